//! Streams bodies of any length, such as logs.

use kops_model::Fault;

use crate::{client::Client, error::RequestError};

impl Client {
    /// Streams the body at `path` into `sink`, which returns false to stop early.
    ///
    /// The request is retried only before the first byte, so `sink` never sees a byte twice. Fails if
    /// the server refuses or stops sending, perhaps after `sink` has received a part.
    pub async fn download(
        &self,
        step: &str,
        path: &str,
        sink: impl FnMut(&[u8]) -> bool,
    ) -> Result<(), Fault> {
        Ok(self.download_with_status(step, path, sink).await?)
    }

    /// The same as [`Self::download`], with an error that keeps the HTTP status.
    pub async fn download_with_status(
        &self,
        step: &str,
        path: &str,
        mut sink: impl FnMut(&[u8]) -> bool,
    ) -> Result<(), RequestError> {
        let request = self.get_request(step, path).accept("*/*");
        let mut response = self.retry_read(|| self.send(&request)).await?;
        while let Some(chunk) = response.chunk().await? {
            if !sink(&chunk) {
                break;
            }
        }
        Ok(())
    }
}
