//! kOps' trace file: where it goes, and its records.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use crc_fast::CrcAlgorithm;
use kops_model::variable;
use prost::Message;

use super::otlp::{self, Export, Span};
use crate::{Error, Exit};

/// The variables that name a trace file. A child that inherited one would truncate ours.
pub const FILE_VARIABLES: [&str; 2] = ["OTEL_EXPORTER_OTLP_TRACES_FILE", "OTEL_EXPORTER_OTLP_FILE"];
const DIR_VARIABLES: [&str; 2] = ["OTEL_EXPORTER_OTLP_TRACES_DIR", "OTEL_EXPORTER_OTLP_DIR"];

const DECLARATION_CODE: u32 = 1;
const EXPORT_CODE: u32 = 32;

/// Tells a reader which message the records with this code hold.
#[derive(Message)]
struct Declaration {
    #[prost(uint32, tag = "1")]
    code: u32,
    #[prost(string, tag = "2")]
    name: String,
}

pub struct TraceFile(File);

impl TraceFile {
    /// The file that the environment asks for, if any.
    pub fn from_environment(program: &str) -> Result<Option<Self>, Error> {
        let given = |name| Some((name, variable::path(name)?));
        let Some((variable, path)) = FILE_VARIABLES.into_iter().chain(DIR_VARIABLES).find_map(given) else {
            return Ok(None);
        };
        let created = if FILE_VARIABLES.contains(&variable) {
            Self::create(&path)
        } else {
            let now = jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ");
            let name = format!("{program}-{}-{now}.otel", std::process::id());
            fs::create_dir_all(&path).and_then(|()| Self::create(&path.join(name)))
        };
        created.map(Some).map_err(|error| {
            let place = path.display();
            Error::new(Exit::Unknown, format!("could not write traces to {place} ({variable}): {error}"))
        })
    }

    fn create(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let mut file = Self(options.write(true).create(true).truncate(true).open(path)?);
        // Opening does not change the mode of an existing file. The mode of a device or a pipe is left alone.
        #[cfg(unix)]
        if file.0.metadata()?.is_file() {
            file.0.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
        }
        file.write_record(DECLARATION_CODE, &Declaration { code: EXPORT_CODE, name: otlp::EXPORT.into() })?;
        Ok(file)
    }

    pub fn write(&mut self, spans: Vec<Span>) -> io::Result<()> {
        self.write_record(EXPORT_CODE, &Export::new(spans))
    }

    /// Writes one record: its length, CRC-32C, flags and type code, then the body.
    fn write_record(&mut self, code: u32, message: &impl Message) -> io::Result<()> {
        let body = message.encode_to_vec();
        let length = u32::try_from(body.len()).map_err(io::Error::other)?;
        let crc = crc_fast::checksum(CrcAlgorithm::Crc32Iscsi, &body) as u32;
        let head = [length, crc, 0, code].map(u32::to_be_bytes);
        self.0.write_all(&[head.as_flattened(), &body].concat())
    }
}
