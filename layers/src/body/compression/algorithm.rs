//! The formats.

use std::io::{self, Read, Write};

use flate2::{
    Compression,
    bufread::{GzDecoder, ZlibDecoder},
    write::GzEncoder,
};

use crate::body::{BodyError, BodyErrorKind};

/// A body may be several compressed parts in a row. An empty part takes time and yields nothing, so
/// the limit on the size would not stop a long run of them.
const MOST_PARTS: usize = 10_000;
/// 8 MiB, which zstd's ordinary levels ask for when they do not know the size of their input.
const LEAST_WINDOW_LOG: u32 = 23;
/// The most that zstd takes on every platform.
const MOST_WINDOW_LOG: u32 = 30;

#[derive(Clone, Copy, Debug)]
pub(super) enum Algorithm {
    Gzip,
    Zstd,
    /// Only read, for Celery, which calls it gzip.
    Zlib,
}

impl Algorithm {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
            Self::Zlib => "zlib",
        }
    }

    pub(super) fn begins(self, bytes: &[u8]) -> bool {
        match self {
            Self::Gzip => matches!(bytes, [0x1F, 0x8B, ..]),
            Self::Zlib => matches!(bytes, [0x78, 0x01 | 0x5E | 0x9C | 0xDA, ..]),
            // The second is a frame that readers skip.
            Self::Zstd => {
                matches!(bytes, [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..])
            }
        }
    }

    pub(super) fn compress(self, body: &[u8]) -> io::Result<Vec<u8>> {
        match self {
            Self::Gzip => {
                let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
                encoder.write_all(body)?;
                encoder.finish()
            }
            Self::Zlib => Err(io::ErrorKind::Unsupported.into()),
            Self::Zstd => {
                let mut encoder = zstd::Encoder::new(Vec::new(), zstd::DEFAULT_COMPRESSION_LEVEL)?;
                // Without the checksum, a damaged body can decompress to other bytes. Without the
                // size, some readers refuse it.
                encoder.include_checksum(true)?;
                encoder.set_pledged_src_size(Some(body.len() as u64))?;
                encoder.write_all(body)?;
                encoder.finish()
            }
        }
    }

    /// Stops once it has more than `limit` bytes. zstd may keep about `window` bytes besides.
    pub(super) fn decompress(
        self,
        mut input: &[u8],
        limit: usize,
        window: usize,
    ) -> Result<Vec<u8>, BodyError> {
        let name = self.name();
        let malformed = |detail: String| BodyError::new(BodyErrorKind::Malformed, detail);
        let too_large = || BodyError::too_large("the decompressed body", limit, "CompressionLayer");
        let mut output = Vec::new();
        for _ in 0..MOST_PARTS {
            let room = (limit - output.len()) as u64;
            if self.declared_size(input).is_some_and(|size| size > room) {
                return Err(too_large());
            }
            self.part(&mut input, window)
                .and_then(|part| part.take(room.saturating_add(1)).read_to_end(&mut output))
                .map_err(|error| match error.kind() {
                    io::ErrorKind::UnexpectedEof => malformed(format!("the {name} is cut short")),
                    _ => malformed(format!("the {name} cannot be read")).caused_by(error),
                })?;
            if output.len() > limit {
                return Err(too_large());
            }
            // Tools that write in blocks pad the last one with zeros.
            if input.iter().all(|&byte| byte == 0) {
                return Ok(output);
            }
            if !self.begins(input) {
                return Err(malformed(format!("{} stray bytes follow the {name}", input.len())));
            }
        }
        Err(malformed(format!("the {name} has more than {MOST_PARTS} parts")))
    }

    fn declared_size(self, input: &[u8]) -> Option<u64> {
        match self {
            Self::Gzip | Self::Zlib => None,
            Self::Zstd => zstd::zstd_safe::get_frame_content_size(input).ok().flatten(),
        }
    }

    /// Reads one gzip member or zstd frame, and leaves `input` at the next.
    fn part<'a>(self, input: &'a mut &[u8], window: usize) -> io::Result<Box<dyn Read + 'a>> {
        match self {
            Self::Gzip => Ok(Box::new(GzDecoder::new(input))),
            Self::Zlib => Ok(Box::new(ZlibDecoder::new(input))),
            Self::Zstd => {
                let window_log = window.checked_next_power_of_two().map_or(u32::MAX, usize::ilog2);
                let mut decoder = zstd::Decoder::with_buffer(input)?.single_frame();
                decoder.window_log_max(window_log.clamp(LEAST_WINDOW_LOG, MOST_WINDOW_LOG))?;
                Ok(Box::new(decoder))
            }
        }
    }
}
