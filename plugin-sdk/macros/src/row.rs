//! `#[derive(Row)]`.

use heck::ToSnakeCase;
use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{DeriveInput, Error, Field, Ident, LitStr, Result, Type};

struct Column<'a> {
    field: &'a Ident,
    kind: &'a Type,
    name: String,
    number: u32,
}

impl<'a> Column<'a> {
    fn parse(source: &'a Field, number: u32) -> Result<Self> {
        let field = source.ident.as_ref().ok_or_else(|| Error::new_spanned(source, "a row's fields need names"))?;
        let mut name = field.unraw().to_string();
        for attribute in source.attrs.iter().filter(|attribute| attribute.path().is_ident("row")) {
            attribute.parse_nested_meta(|meta| {
                if !meta.path.is_ident("name") {
                    return Err(meta.error("expected `name = \"…\"`"));
                }
                name = meta.value()?.parse::<LitStr>()?.value();
                Ok(())
            })?;
        }
        Ok(Self { field, kind: &source.ty, name, number })
    }
}

struct Table<'a> {
    name: String,
    is_keyed: bool,
    key: Vec<&'a Column<'a>>,
}

impl<'a> Table<'a> {
    fn parse(input: &DeriveInput, columns: &'a [Column<'a>]) -> Result<Self> {
        let mut table = Self { name: input.ident.unraw().to_string().to_snake_case(), is_keyed: false, key: vec![] };
        for attribute in input.attrs.iter().filter(|attribute| attribute.path().is_ident("row")) {
            attribute.parse_nested_meta(|meta| {
                if meta.path.is_ident("table") {
                    table.name = meta.value()?.parse::<LitStr>()?.value();
                    return Ok(());
                }
                table.is_keyed = meta.path.is_ident("key");
                if !(table.is_keyed || meta.path.is_ident("unique")) || !table.key.is_empty() {
                    return Err(meta.error("expected `table = \"…\"`, and at most one of `key(…)` and `unique(…)`"));
                }
                meta.parse_nested_meta(|part| {
                    let column = columns.iter().find(|column| part.path.is_ident(column.field));
                    table.key.push(column.ok_or_else(|| part.error("the struct has no such field"))?);
                    Ok(())
                })
            })?;
        }
        Ok(table)
    }
}

/// Statements that read `columns` from `row`, into variables named by [`variable`].
fn read(columns: &[&Column<'_>]) -> TokenStream {
    let variables: Vec<Ident> = columns.iter().map(|column| variable(column)).collect();
    let numbers = columns.iter().map(|column| column.number);
    quote! {
        #(let mut #variables = ::std::option::Option::None;)*
        for field in ::weir_sdk::internal::Fields(row) {
            match field.ok()? {
                #((#numbers, field) => ::weir_sdk::row::Column::take(&mut #variables, field)?,)*
                _ => {}
            }
        }
        #(let #variables = #variables.or_else(::weir_sdk::row::Column::absent)?;)*
    }
}

fn variable(column: &Column<'_>) -> Ident {
    format_ident!("column_{}", column.number)
}

fn keyed(row: &Ident, key: &[&Column<'_>]) -> TokenStream {
    let kinds = key.iter().map(|column| column.kind);
    let variables: Vec<Ident> = key.iter().map(|column| variable(column)).collect();
    // A row's fields ascend, whatever the order of its key.
    let mut ascending = key.to_vec();
    ascending.sort_by_key(|column| column.number);
    let put = ascending.iter().map(|column| {
        let (variable, number) = (variable(column), column.number);
        quote!(::weir_sdk::row::Column::put(#variable, #number, out);)
    });
    let read = read(key);
    quote! {
        #[allow(unused_parens)]
        impl ::weir_sdk::row::Keyed for #row {
            type Key = (#(#kinds),*);

            fn put_key((#(#variables),*): &Self::Key, out: &mut ::std::vec::Vec<u8>) {
                #(#put)*
            }

            fn take_key(row: &[u8]) -> ::std::option::Option<Self::Key> {
                #read
                ::std::option::Option::Some((#(#variables),*))
            }
        }
    }
}

pub fn derive(input: &DeriveInput) -> Result<TokenStream> {
    let fields = crate::struct_fields(input)?.iter().zip(1..);
    let columns = fields.map(|(field, number)| Column::parse(field, number)).collect::<Result<Vec<_>>>()?;
    let Table { name, is_keyed, key } = Table::parse(input, &columns)?;
    let row = &input.ident;
    let declared = columns
        .iter()
        .map(|Column { kind, name, .. }| quote_spanned!(kind.span()=> ::weir_sdk::row::ColumnSpec::of::<#kind>(#name)));
    let key_names = key.iter().map(|column| &column.name);
    let fields: Vec<&Ident> = columns.iter().map(|column| column.field).collect();
    let numbers = columns.iter().map(|column| column.number);
    let variables = columns.iter().map(variable);
    let read = read(&columns.iter().collect::<Vec<_>>());
    let keyed = is_keyed.then(|| keyed(row, &key));
    Ok(quote! {
        impl ::weir_sdk::row::Row for #row {
            #[inline]
            fn table() -> &'static ::weir_sdk::row::Table {
                static TABLE: ::weir_sdk::row::Table = ::weir_sdk::row::Table {
                    name: #name,
                    columns: &[#(#declared),*],
                    key: &[#(#key_names),*],
                    is_keyed: #is_keyed,
                };
                &TABLE
            }

            #[inline]
            fn put(&self, out: &mut ::std::vec::Vec<u8>) {
                #(::weir_sdk::row::Column::put(&self.#fields, #numbers, out);)*
            }

            fn take(row: &[u8]) -> ::std::option::Option<Self> {
                #read
                ::std::option::Option::Some(Self { #(#fields: #variables),* })
            }
        }

        #keyed
    })
}
