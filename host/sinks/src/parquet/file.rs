//! One Parquet file, uploaded a row group at a time so that it is never whole in memory.

use std::sync::Arc;

use anyhow::anyhow;
use arrow_array::RecordBatch;
use arrow_schema::{DataType, SchemaRef};
use object_store::path::Path;
use object_store::{ObjectStore, buffered::BufWriter};
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::errors::ParquetError;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use tokio::io::AsyncWriteExt;

use crate::fault::{Fault, Outcome};

/// Compressed: about 100,000 logs.
const ROW_GROUP_BYTES: usize = 4 << 20;
/// The smallest part that S3 takes.
const PART_BYTES: usize = 5 << 20;

fn writer(schema: &SchemaRef) -> Result<ArrowWriter<Vec<u8>>, ParquetError> {
    // Hashes defeat a dictionary, and zstd finds repeated addresses for less than building one costs.
    // Level -1 skips entropy coding, which gains next to nothing on hashes.
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::try_new(-1)?))
        .set_dictionary_enabled(false)
        .set_data_page_size_limit(256 << 10)
        .set_statistics_enabled(EnabledStatistics::Chunk);
    for field in schema.fields() {
        if field.data_type().is_integer() || matches!(field.data_type(), DataType::Timestamp(..)) {
            properties = properties.set_column_encoding(field.name().as_str().into(), Encoding::DELTA_BINARY_PACKED);
        }
    }
    ArrowWriter::try_new(Vec::new(), schema.clone(), Some(properties.build()))
}

/// A file with a schema and no rows.
pub fn empty(schema: &SchemaRef) -> Outcome<Vec<u8>> {
    Ok(writer(schema)?.into_inner()?)
}

pub struct File {
    pub path: Path,
    writer: ArrowWriter<Vec<u8>>,
    upload: BufWriter,
}

impl File {
    pub fn new(store: Arc<dyn ObjectStore>, path: Path, schema: &SchemaRef) -> Outcome<Self> {
        let upload = BufWriter::with_capacity(store, path.clone(), PART_BYTES).with_max_concurrency(2);
        Ok(Self { path, writer: writer(schema)?, upload })
    }

    /// About how large it would be if it ended now.
    pub fn size(&self) -> usize {
        self.writer.bytes_written() + self.writer.in_progress_size()
    }

    pub fn memory(&self) -> usize {
        self.writer.memory_size()
    }

    pub async fn write(&mut self, rows: &RecordBatch) -> Outcome {
        self.writer.write(rows)?;
        if self.writer.in_progress_size() >= ROW_GROUP_BYTES {
            self.writer.flush()?;
        }
        self.send().await
    }

    pub async fn end_row_group(&mut self) -> Outcome {
        self.writer.flush()?;
        self.send().await
    }

    pub async fn finish(mut self) -> Outcome<Path> {
        self.writer.finish()?;
        self.send().await?;
        self.upload.shutdown().await.map_err(|error| match error.downcast::<object_store::Error>() {
            Ok(error) => error.into(),
            Err(error) => Fault::passing(error.into()),
        })?;
        Ok(self.path)
    }

    /// The writer counts its own offsets, so taking its output does not disturb it.
    async fn send(&mut self) -> Outcome {
        let written = std::mem::take(self.writer.inner_mut());
        if !written.is_empty() {
            self.upload.put(written.into()).await?;
        }
        Ok(())
    }
}

impl From<ParquetError> for Fault {
    fn from(error: ParquetError) -> Self {
        anyhow!(error).into()
    }
}
