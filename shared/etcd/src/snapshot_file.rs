//! Checks `etcd.backup.gz`: the gzip of a bbolt database, which etcd ends with the SHA-256 of all before it.

use std::io::{self, Read, Write};

use flate2::{read::GzDecoder, write::MultiGzDecoder};
use ring::digest::{Context, SHA256, SHA256_OUTPUT_LEN};

/// The gzip of an empty database is larger than this.
pub const MIN_BYTES: u64 = 128;
/// How much of a file's start [`check_ends`] needs.
pub const HEAD_BYTES: u64 = 4096;
/// How much of its end. gzip has the length of the content there.
pub const TAIL_BYTES: u64 = 4;

/// bbolt's magic number, and where it stands: after the header of the first page.
const MAGIC: (u32, usize) = (0xED0C_DAED, 16);
const DATABASE_HEAD_BYTES: usize = MAGIC.1 + 4;

/// What is wrong with a snapshot.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Damage {
    /// The backup has no snapshot.
    #[error("its snapshot is missing")]
    Missing,
    /// It has only this many bytes.
    #[error("its snapshot has only {0} bytes")]
    TooSmall(u64),
    /// gzip finds this wrong with it.
    #[error("its snapshot is cut short, or is not a sound gzip: {0}")]
    Gzip(String),
    /// It is the gzip of something else.
    #[error("its snapshot is not an etcd database")]
    NotADatabase,
    /// Its length leaves no room for the checksum.
    #[error("its snapshot is cut short, or lacks etcd's checksum")]
    NoChecksum,
    /// It differs from what etcd sent.
    #[error("its snapshot does not match etcd's checksum")]
    Checksum,
}

impl From<io::Error> for Damage {
    fn from(error: io::Error) -> Self {
        Self::Gzip(error.to_string())
    }
}

fn check_shape(head: &[u8], length: u64) -> Result<(), Damage> {
    if head.get(MAGIC.1..DATABASE_HEAD_BYTES) != Some(&MAGIC.0.to_le_bytes()) {
        return Err(Damage::NotADatabase);
    }
    // etcd's own test: a database has whole pages, so what is left over is the checksum.
    if length % 512 != SHA256_OUTPUT_LEN as u64 {
        return Err(Damage::NoChecksum);
    }
    Ok(())
}

/// The cheap check. It finds a file that is no snapshot, and all but 1 in 512 of those that were cut short.
/// It does not find damage in the middle.
pub fn check_ends(head: &[u8], tail: &[u8]) -> Result<(), Damage> {
    let mut start = Vec::new();
    GzDecoder::new(head).take(DATABASE_HEAD_BYTES as u64).read_to_end(&mut start)?;
    let length = tail.try_into().map(u32::from_le_bytes).map_err(|_| Damage::NoChecksum)?;
    check_shape(&start, length.into())
}

/// The whole check, of a file that arrives in pieces. Its memory does not grow with the file.
pub struct Verifier(MultiGzDecoder<Content>);

/// Hashes all that is written to it but the last bytes, which may be the checksum.
struct Content {
    hash: Context,
    head: Vec<u8>,
    held_back: Vec<u8>,
    length: u64,
}

impl Write for Content {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.head.extend(bytes.iter().take(DATABASE_HEAD_BYTES - self.head.len()));
        self.length += bytes.len() as u64;
        self.held_back.extend_from_slice(bytes);
        let ready = self.held_back.len().saturating_sub(SHA256_OUTPUT_LEN);
        self.hash.update(&self.held_back[..ready]);
        self.held_back.drain(..ready);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Default for Verifier {
    fn default() -> Self {
        let content =
            Content { hash: Context::new(&SHA256), head: Vec::new(), held_back: Vec::new(), length: 0 };
        Self(MultiGzDecoder::new(content))
    }
}

impl Verifier {
    /// Takes the next piece of the file.
    pub fn feed(&mut self, piece: &[u8]) -> Result<(), Damage> {
        Ok(self.0.write_all(piece)?)
    }

    /// Call this at the end of the file.
    pub fn finish(self) -> Result<(), Damage> {
        let content = self.0.finish()?;
        check_shape(&content.head, content.length)?;
        if content.hash.finish().as_ref() == content.held_back { Ok(()) } else { Err(Damage::Checksum) }
    }
}

#[cfg(test)]
mod tests {
    use flate2::{Compression, write::GzEncoder};

    use super::*;

    fn snapshot() -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(1);
        let mut bytes: Vec<_> = (0..16 * 4096).map(|_| random.u8(..4)).collect();
        bytes[16..20].copy_from_slice(&[0xED, 0xDA, 0x0C, 0xED]);
        bytes.extend(ring::digest::digest(&SHA256, &bytes).as_ref());
        bytes
    }

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    fn verify(file: &[u8], piece: usize) -> Result<(), Damage> {
        let mut verifier = Verifier::default();
        file.chunks(piece).try_for_each(|piece| verifier.feed(piece))?;
        verifier.finish()
    }

    fn ends(file: &[u8]) -> Result<(), Damage> {
        check_ends(&file[..file.len().min(HEAD_BYTES as usize)], &file[file.len() - TAIL_BYTES as usize..])
    }

    #[test]
    fn a_sound_snapshot_passes_however_it_arrives() {
        let file = gzip(&snapshot());
        assert_eq!([verify(&file, 1), verify(&file, 4099), ends(&file)], [Ok(()), Ok(()), Ok(())]);
    }

    #[test]
    fn a_cut_or_a_flipped_bit_is_found_anywhere() {
        let file = gzip(&snapshot());
        // The ten bytes of gzip's header hold a time and other fields that nothing checks.
        for at in (10..file.len()).step_by(499).chain(file.len() - 9..file.len()) {
            assert!(verify(&file[..at], 4096).is_err(), "cut at {at}");
            let mut flipped = file.clone();
            flipped[at] ^= 1;
            assert!(verify(&flipped, 4096).is_err(), "flipped at {at}");
        }
        assert!(ends(&file[..file.len() / 2]).is_err());
    }

    #[test]
    fn damage_from_before_the_gzip_is_found() {
        let mut flipped = snapshot();
        flipped[9000] ^= 1;
        assert_eq!(verify(&gzip(&flipped), 4096), Err(Damage::Checksum));
        for (content, damage) in
            [(&snapshot()[..8192], Damage::NoChecksum), (&[7; 544], Damage::NotADatabase)]
        {
            let file = gzip(content);
            assert_eq!([verify(&file, 4096), ends(&file)], [Err(damage.clone()), Err(damage)]);
        }
        assert!(matches!(ends(b"not a snapshot"), Err(Damage::Gzip(_))));
    }
}
