//! An EVM block as flat, fixed-width rows that a plugin reads in place.
//!
//! ```text
//! Header | rows of each section, in order | heap
//! ```
//!
//! Counts and offsets are little-endian; 256-bit values are big-endian, as on chain.
//! A reader ignores sections that it does not know, so a new kind of row takes a free section.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The protobuf type that these rows are made from.
pub const PAYLOAD_TYPE: &str = "sf.ethereum.type.v2.Block";

/// The version of this layout, which the node also stores.
pub const VERSION: u32 = 1;

/// In place of a row number, when the view holds no such row.
pub const NO_ROW: u32 = u32::MAX;

const SECTIONS: usize = 8;

macro_rules! flat {
    ($($item:item)*) => {$(
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
        #[repr(C)]
        #[allow(missing_docs)]
        $item
    )*};
}

flat! {
    /// A run of bytes: of the view for a section, and otherwise of the heap.
    pub struct Span {
        pub offset: U32,
        pub length: U32,
    }

    /// A value that a chain or a provider may leave out.
    pub struct Optional<T> {
        pub present: u8,
        pub value: T,
    }

    /// The block itself. At `logs` detail only number, timestamp and hash are known.
    pub struct Header {
        pub version: U32,
        pub sections: [Span; SECTIONS],
        pub heap_offset: U32,
        pub number: U64,
        /// Seconds since the Unix epoch.
        pub timestamp: U64,
        pub hash: [u8; 32],
        pub parent_hash: [u8; 32],
        pub coinbase: [u8; 20],
        pub gas_used: U64,
        pub gas_limit: U64,
        pub base_fee: Optional<[u8; 32]>,
    }

    /// A log of a receipt.
    pub struct Log {
        pub address: [u8; 20],
        pub topic_count: u8,
        /// Zero past `topic_count`.
        pub topics: [[u8; 32]; 4],
        pub data: Span,
        /// Unique within the block.
        pub index: U32,
        pub transaction_index: U32,
        pub transaction_hash: [u8; 32],
        /// Its transaction among this view's, or [`NO_ROW`].
        pub transaction_row: U32,
    }

    /// A transaction with its receipt.
    pub struct Transaction {
        pub hash: [u8; 32],
        pub index: U32,
        pub kind: U32,
        /// 0 unknown, 1 succeeded, 2 failed, 3 reverted.
        pub status: u8,
        /// 0 if it is only here as the transaction of a matching log or call.
        pub matched: u8,
        pub from: [u8; 20],
        /// For a creation, the new contract.
        pub to: Optional<[u8; 20]>,
        pub nonce: U64,
        pub value: [u8; 32],
        pub gas_limit: U64,
        pub gas_used: U64,
        pub gas_price: Optional<[u8; 32]>,
        pub max_fee_per_gas: Optional<[u8; 32]>,
        pub max_priority_fee_per_gas: Optional<[u8; 32]>,
        pub input: Span,
    }

    /// A call at any depth of a transaction. It needs `traces` detail.
    pub struct Call {
        /// Its transaction among this view's.
        pub transaction_row: U32,
        /// Counted from 1 within the transaction.
        pub index: U32,
        /// 0 for the transaction's own call.
        pub parent_index: U32,
        pub depth: U32,
        /// 1 call, 2 callcode, 3 delegatecall, 4 staticcall, 5 create.
        pub kind: u8,
        /// 1 if this call itself failed.
        pub failed: u8,
        /// 1 if it had no effect, because it or a call around it failed.
        pub reverted: u8,
        pub caller: [u8; 20],
        pub address: [u8; 20],
        pub value: [u8; 32],
        pub gas_limit: U64,
        pub gas_used: U64,
        pub input: Span,
        pub output: Span,
    }

    /// A change to an account that took effect. Rows are in execution order, and need `traces` detail.
    pub struct Change {
        /// 1 storage, 2 balance, 3 nonce, 4 code.
        pub kind: u8,
        pub address: [u8; 20],
        /// The storage slot, and otherwise zero.
        pub key: [u8; 32],
        /// For code, its hash.
        pub old: [u8; 32],
        pub new: [u8; 32],
        /// The new code, and otherwise empty.
        pub code: Span,
        /// For a balance, a `sf.ethereum.type.v2.BalanceChange.Reason`.
        pub reason: U32,
        /// Its transaction among this view's, or [`NO_ROW`] for a change by the block itself, such as a reward.
        pub transaction_row: U32,
        /// The [`Call::index`] of the call that made it, or 0.
        pub call_index: U32,
        /// Its place in the block's execution.
        pub ordinal: U64,
    }
}

impl Change {
    /// The [`Change::kind`] of a write to a storage slot.
    pub const STORAGE: u8 = 1;
    /// The [`Change::kind`] of a new balance.
    pub const BALANCE: u8 = 2;
    /// The [`Change::kind`] of a new nonce.
    pub const NONCE: u8 = 3;
    /// The [`Change::kind`] of new code.
    pub const CODE: u8 = 4;
}

impl<T: FromZeros + Copy> Optional<T> {
    /// Flattens an option.
    #[inline]
    pub fn new(value: Option<T>) -> Self {
        Self { present: value.is_some().into(), value: value.unwrap_or_else(T::new_zeroed) }
    }

    /// The value, if it is present.
    #[inline]
    pub fn get(&self) -> Option<T> {
        (self.present != 0).then_some(self.value)
    }
}

/// A kind of row, and the section that holds it.
pub trait Row: FromBytes + IntoBytes + Immutable + KnownLayout + Unaligned {
    /// Its place in [`Header::sections`].
    const SECTION: usize;
}

impl Row for Log {
    const SECTION: usize = 0;
}

impl Row for Transaction {
    const SECTION: usize = 1;
}

impl Row for Call {
    const SECTION: usize = 2;
}

impl Row for Change {
    const SECTION: usize = 3;
}

/// Borrowed access to an encoded block. Each read checks its bounds.
#[derive(Debug, Clone, Copy)]
pub struct View<'a> {
    /// The block's own fields.
    pub header: &'a Header,
    bytes: &'a [u8],
    heap: &'a [u8],
}

impl<'a> View<'a> {
    /// `None` if the bytes are too short or of another version.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        let (header, _) = Header::ref_from_prefix(bytes).ok()?;
        let heap = bytes.get(header.heap_offset.get() as usize..)?;
        (header.version == VERSION).then_some(Self { header, bytes, heap })
    }

    /// All rows of one kind.
    #[inline]
    pub fn rows<R: Row>(&self) -> Option<&'a [R]> {
        <[R]>::ref_from_bytes(self.header.sections[R::SECTION].of(self.bytes)?).ok()
    }

    /// The bytes that a row points at.
    #[inline]
    pub fn heap(&self, span: Span) -> Option<&'a [u8]> {
        span.of(self.heap)
    }

    /// Encodes a view of this block with only these of its logs. Unlike a [`Builder`], it copies each byte once.
    pub fn with_logs(&self, logs: &[&Log]) -> Option<Vec<u8>> {
        let mut header = *self.header;
        let mut lengths = [0; SECTIONS];
        lengths[Log::SECTION] = logs.len() * size_of::<Log>();
        let heap_offset = header.lay_out(lengths);
        let heap_length: usize = logs.iter().map(|log| log.data.length.get() as usize).sum();
        let mut out = Vec::with_capacity(heap_offset + heap_length.min(self.heap.len()));
        out.extend_from_slice(header.as_bytes());
        let mut offset = 0;
        for log in logs {
            let data = Span::new(offset, log.data.length.get() as usize);
            offset += data.length.get() as usize;
            out.extend_from_slice(Log { data, ..**log }.as_bytes());
        }
        for log in logs {
            out.extend_from_slice(self.heap(log.data)?);
        }
        Some(out)
    }
}

impl Header {
    /// Places sections of these lengths, and returns where the heap starts.
    fn lay_out(&mut self, lengths: [usize; SECTIONS]) -> usize {
        let mut offset = size_of::<Header>();
        for (span, length) in self.sections.iter_mut().zip(lengths) {
            *span = Span::new(offset, length);
            offset += length;
        }
        self.version = VERSION.into();
        self.heap_offset = (offset as u32).into();
        offset
    }
}

impl Span {
    #[inline]
    fn new(offset: usize, length: usize) -> Self {
        Self { offset: (offset as u32).into(), length: (length as u32).into() }
    }

    #[inline]
    fn of(self, bytes: &[u8]) -> Option<&[u8]> {
        bytes.get(self.offset.get() as usize..)?.get(..self.length.get() as usize)
    }
}

/// Encodes blocks of under 4 GiB, and keeps its buffers from one to the next.
#[derive(Debug, Default, Clone)]
pub struct Builder {
    sections: [Vec<u8>; SECTIONS],
    heap: Vec<u8>,
}

impl Builder {
    /// Adds bytes for a row to point at.
    #[inline]
    pub fn store(&mut self, bytes: &[u8]) -> Span {
        let span = Span::new(self.heap.len(), bytes.len());
        self.heap.extend_from_slice(bytes);
        span
    }

    /// Adds a row, and returns its number within its section.
    #[inline]
    pub fn push<R: Row>(&mut self, row: &R) -> u32 {
        let section = &mut self.sections[R::SECTION];
        let number = section.len() / size_of::<R>();
        section.extend_from_slice(row.as_bytes());
        number as u32
    }

    /// Whether no row has been added.
    pub fn is_empty(&self) -> bool {
        self.sections.iter().all(Vec::is_empty)
    }

    /// Returns the block and empties the builder. It fills in the header's version and offsets.
    pub fn finish(&mut self, mut header: Header) -> Vec<u8> {
        let offset = header.lay_out(self.sections.each_ref().map(Vec::len));
        let mut out = Vec::with_capacity(offset + self.heap.len());
        out.extend_from_slice(header.as_bytes());
        for part in self.sections.iter_mut().chain([&mut self.heap]) {
            out.append(part);
        }
        out
    }
}
