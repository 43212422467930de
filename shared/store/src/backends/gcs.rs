//! A store in a bucket of Google Cloud Storage.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use http::Method;
use kops_cloud::{
    Sessions,
    rest::{Client, Page, Request, Response, segment, unless_missing},
};
use kops_model::{Fault, FaultKind};
use serde_json::{Map, Value, json};

use super::{bucket_and_prefix, exact_range, range_header};
use crate::backend::{Backend, Call, Location, Object, UnreadableAcl};

/// The fields of an object that its successor gets, besides its key.
const KEPT_FIELDS: [&str; 4] = ["acl", "contentType", "cacheControl", "metadata"];

#[derive(Debug)]
struct Gcs {
    bucket: String,
    api: Client,
}

pub(super) fn open(
    _: &str,
    rest: &str,
    sessions: &Sessions,
    step: &str,
) -> Result<(Arc<dyn Backend>, String), Fault> {
    let (bucket, prefix) = bucket_and_prefix(rest, "bucket", step)?;
    Ok((Arc::new(Gcs { bucket, api: Client::google_storage(sessions) }), prefix))
}

impl Gcs {
    fn objects(&self) -> String {
        format!("storage/v1/b/{}/o", segment(&self.bucket))
    }

    fn get(&self, file: &Location) -> Request {
        Request::get(
            format!("read {} (storage.objects.get)", file.url),
            format!("{}/{}", self.objects(), segment(&file.key())),
        )
    }

    /// The objects and folders directly below `prefix`, page by page.
    async fn pages(&self, url: &str, prefix: &str) -> Result<Vec<Value>, Fault> {
        let request = Request::get(format!("list {url} (storage.objects.list)"), self.objects());
        let parse = |response: &Response| {
            let page: Value = response.json()?;
            let next = page["nextPageToken"].as_str().map(str::to_owned);
            Ok(Page::new(vec![page], next))
        };
        self.api
            .read_pages(&request.query("prefix", prefix).query("delimiter", "/"), "pageToken", parse)
            .await
    }

    /// Why a write would lose the ACL of `file`. An object's metadata simply lacks an ACL that we may not
    /// read, as it does in a bucket that has none. Only asking for the ACL itself tells the two apart.
    async fn acl_denial(&self, file: &Location) -> Result<Option<Fault>, Fault> {
        let step = format!("read the ACL of {} (storage.objects.getIamPolicy)", file.url);
        match self
            .api
            .read(&Request::get(step, format!("{}/{}/acl", self.objects(), segment(&file.key()))))
            .await
        {
            Err(fault) if fault.kind == FaultKind::Denied => Ok(Some(fault)),
            // With uniform bucket-level access, the answer is 400.
            Err(fault) if !matches!(fault.kind, FaultKind::Rejected | FaultKind::NotFound) => Err(fault),
            _ => Ok(None),
        }
    }

    /// Writes `file` with the ACL and the key of `like`. kOps gives the machines' service account its right
    /// to read in each object's ACL, so a plain upload would leave a new machine unable to boot.
    async fn upload(
        &self,
        file: &Location,
        like: &Location,
        bytes: &[u8],
        generation: Option<&str>,
    ) -> Result<(), Fault> {
        let old: Value = self.api.read_json(&self.get(like).query("projection", "full")).await?;
        if old["acl"].is_null()
            && let Some(denial) = self.acl_denial(like).await?
        {
            return Err(denial);
        }
        let kept =
            KEPT_FIELDS.into_iter().filter_map(|field| Some((field.to_owned(), old.get(field)?.clone())));
        let mut metadata = Value::Object(Map::from_iter(kept));
        metadata["name"] = file.key().into();
        for entry in metadata.get_mut("acl").and_then(Value::as_array_mut).into_iter().flatten() {
            *entry = json!({"entity": entry["entity"], "role": entry["role"]});
        }
        let step = format!("write {} (storage.objects.create)", file.url);
        let mut request =
            Request::post(step, format!("upload/{}", self.objects())).query("uploadType", "multipart");
        if let Some(generation) = generation {
            request = request.query("ifGenerationMatch", generation);
        }
        // An object names the version of its key, and an upload only the key.
        if let Some(key) =
            old["kmsKeyName"].as_str().and_then(|name| name.split("/cryptoKeyVersions/").next())
        {
            request = request.query("kmsKeyName", key);
        }
        match self.api.write(&multipart(request, &metadata, bytes)).await {
            Err(fault) if fault.kind == FaultKind::Conflict => {
                Err(Fault { kind: FaultKind::Transient, ..fault })
            }
            result => result.map(drop),
        }
    }
}

fn multipart(request: Request, metadata: &Value, bytes: &[u8]) -> Request {
    // No content holds its own hash.
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    let boundary: String = hash.as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect();
    let media_type = metadata["contentType"].as_str().unwrap_or("application/octet-stream");
    let head = format!(
        "--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n{metadata}\r\n--{boundary}\r\nContent-Type: {media_type}\r\n\r\n"
    );
    let body = [head.as_bytes(), bytes, format!("\r\n--{boundary}--\r\n").as_bytes()].concat();
    request.body(&format!("multipart/related; boundary={boundary}"), body)
}

fn entries<'a>(pages: &'a [Value], key: &'a str) -> impl Iterator<Item = &'a Value> {
    pages.iter().filter_map(move |page| page[key].as_array()).flatten()
}

impl Backend for Gcs {
    fn id(&self) -> String {
        format!("gs://{}", self.bucket)
    }

    fn read<'a>(&'a self, file: &'a Location) -> Call<'a, Option<Object>> {
        Box::pin(async {
            let response = unless_missing(self.api.read(&self.get(file).query("alt", "media")).await)?;
            Ok(response.map(|response| {
                let version = response.header("x-goog-generation").map(str::to_owned);
                Object { bytes: response.into_bytes(), version, metadata: BTreeMap::new() }
            }))
        })
    }

    fn read_range<'a>(&'a self, file: &'a Location, range: Range<u64>) -> Call<'a, Vec<u8>> {
        Box::pin(async move {
            let request = self.get(file).query("alt", "media").header("range", range_header(&range));
            exact_range(&request, self.api.read(&request).await?.into_bytes(), &range)
        })
    }

    fn size<'a>(&'a self, file: &'a Location) -> Call<'a, Option<u64>> {
        Box::pin(async {
            let pages = self.pages(&file.url, &file.key()).await?;
            let object = entries(&pages, "items").find(|object| object["name"] == file.key());
            Ok(object.and_then(|object| object["size"].as_str()?.parse().ok()))
        })
    }

    fn list<'a>(&'a self, folder: &'a Location) -> Call<'a, Vec<String>> {
        Box::pin(async {
            let prefix = folder.prefix();
            let pages = self.pages(&folder.url, &prefix).await?;
            let names =
                entries(&pages, "items").map(|object| &object["name"]).chain(entries(&pages, "prefixes"));
            let children = names.filter_map(|name| name.as_str()?.strip_prefix(&prefix));
            Ok(children.filter(|name| !name.is_empty()).map(str::to_owned).collect())
        })
    }

    fn write_if_unchanged<'a>(
        &'a self,
        file: &'a Location,
        old: &'a Object,
        bytes: &'a [u8],
    ) -> Call<'a, ()> {
        Box::pin(async {
            let Some(generation) = &old.version else {
                let cause =
                    "the server did not say which generation was read, so another's change could be lost";
                return Err(Fault::new(FaultKind::Rejected, format!("write {}", file.url), cause));
            };
            self.upload(file, file, bytes, Some(generation)).await
        })
    }

    fn write_like<'a>(
        &'a self,
        file: &'a Location,
        reference: &'a Location,
        bytes: &'a [u8],
    ) -> Call<'a, ()> {
        Box::pin(self.upload(file, reference, bytes, None))
    }

    fn delete<'a>(&'a self, file: &'a Location) -> Call<'a, ()> {
        Box::pin(async {
            let step = format!("delete {} (storage.objects.delete)", file.url);
            let request =
                Request::new(Method::DELETE, step, format!("{}/{}", self.objects(), segment(&file.key())));
            unless_missing(self.api.write(&request).await).map(drop)
        })
    }

    fn unreadable_acl<'a>(&'a self, file: &'a Location) -> Call<'a, Option<UnreadableAcl>> {
        Box::pin(async {
            let remedy = "allow storage.objects.getIamPolicy and setIamPolicy on the bucket";
            Ok(self.acl_denial(file).await?.map(|fault| UnreadableAcl { fault, remedy }))
        })
    }
}
