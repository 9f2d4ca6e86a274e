//! The macros of `weir-sdk`, which re-exports them.

mod row;

use proc_macro::TokenStream;
use quote::quote;
use syn::{Data, DeriveInput, Error, Fields, ItemFn, parse_macro_input};

/// Makes a `fn(&mut Plugin)` the crate's plugin. A crate has one.
///
/// The function stays as it is, so that tests can pass it to `Test::new`. On wasm the macro adds the
/// module's exports, under the crate's name and version.
#[proc_macro_attribute]
pub fn plugin(arguments: TokenStream, item: TokenStream) -> TokenStream {
    parse_macro_input!(arguments as syn::parse::Nothing);
    let function = parse_macro_input!(item as ItemFn);
    let name = &function.sig.ident;
    quote! {
        #[cfg_attr(not(target_family = "wasm"), allow(dead_code))]
        #function

        #[cfg(target_family = "wasm")]
        const _: () = {
            struct Exported;

            impl ::weir_sdk::internal::Definition for Exported {
                const NAME: &'static str = env!("CARGO_PKG_NAME");
                const VERSION: &'static str = env!("CARGO_PKG_VERSION");
                const DEFINE: fn(&mut ::weir_sdk::Plugin) = #name;
            }

            ::weir_sdk::internal::bindings::export!(Exported);
        };
    }
    .into()
}

/// Makes a struct a row of a table, with one column per field.
///
/// | Attribute | Meaning |
/// |---|---|
/// | `#[row(table = "name")]` | The table's name. The default is the struct's, in snake case. |
/// | `#[row(key(a, b))]` | A keyed table: a row replaces the one with the same key, and can be deleted. |
/// | `#[row(unique(a, b))]` | An append-only table in which no two rows share these fields. |
/// | `#[row(name = "column")]` | On a field, the column's name. |
#[proc_macro_derive(Row, attributes(row))]
pub fn derive_row(item: TokenStream) -> TokenStream {
    row::derive(&parse_macro_input!(item as DeriveInput)).unwrap_or_else(Error::into_compile_error).into()
}

/// Lets a struct be a key or a value in state. Its fields are stored in order, with no names.
#[proc_macro_derive(Stored)]
pub fn derive_stored(item: TokenStream) -> TokenStream {
    let input = parse_macro_input!(item as DeriveInput);
    let name = &input.ident;
    let expand = |fields: &Fields| {
        let members: Vec<_> = fields.members().collect();
        quote! {
            impl ::weir_sdk::state::Stored for #name {
                #[inline]
                fn store(&self, out: &mut ::std::vec::Vec<u8>) {
                    #(::weir_sdk::state::Stored::store(&self.#members, out);)*
                }

                #[inline]
                fn load(bytes: &mut &[u8]) -> ::std::option::Option<Self> {
                    ::std::option::Option::Some(Self { #(#members: ::weir_sdk::state::Stored::load(bytes)?,)* })
                }
            }
        }
    };
    struct_fields(&input).map_or_else(Error::into_compile_error, expand).into()
}

fn struct_fields(input: &DeriveInput) -> syn::Result<&Fields> {
    match &input.data {
        Data::Struct(data) if input.generics.params.is_empty() => Ok(&data.fields),
        _ => Err(Error::new_spanned(&input.ident, "only a struct with no generics or lifetimes can derive this")),
    }
}
