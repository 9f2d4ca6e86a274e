//! Side files. The input is a table's length in two bytes, the table, and the frames.

use bytes::Bytes;
use prost::Message as _;
use weir_firehose::archive::frames::Packer;
use weir_firehose::archive::side::{self, Side, Table};
use weir_stream::Mark;

/// Each row of a table that is taken lies in the extent that is fetched for it.
pub fn side(input: &[u8]) -> Option<()> {
    side::parse(&Bytes::copy_from_slice(input));
    let (length, rest) = input.split_first_chunk()?;
    let (table, frames) = rest.split_at_checked(u16::from_le_bytes(*length).into())?;
    let Side { table, views_offset } = side::parse(&side::encode(&Table::decode(table).ok()?, frames))?;
    (0..table.marks.len()).try_for_each(|row| {
        assert!(table.records.extent(row + 1, 1 << 20).items.contains(&(row + 1)));
        let extent = table.views.extent(row, 64);
        assert!(extent.items.contains(&row) && extent.items.end <= table.marks.len());
        assert!(views_offset.checked_add(extent.bytes.end).is_some());
        let fetched = frames.get(extent.bytes.start as usize..extent.bytes.end as usize)?;
        assert_eq!(table.views.unpack(fetched, row..extent.items.end).ok()?.len(), extent.items.end - row);
        Some(())
    })
}

pub fn seeds() -> Vec<Vec<u8>> {
    let pack = |count: u8| {
        let mut packer = Packer::new(100).unwrap();
        (0..count).for_each(|item| packer.push(|out| out.extend([item; 60])).unwrap());
        packer.finish().unwrap()
    };
    let marks = (0..3).map(|number| Mark::of_block(number, vec![7], 1)).collect();
    let ((frames, views), (_, records)) = (pack(3), pack(4));
    vec![input(&Table { marks, views, records }, &frames)]
}

pub fn input(table: &Table, frames: &[u8]) -> Vec<u8> {
    [&(table.encoded_len() as u16).to_le_bytes()[..], &table.encode_to_vec(), frames].concat()
}
