//! The S3 API, with the bucket in the path.

use std::collections::{BTreeMap, BTreeSet};

use super::wire::{Answer, Failure, Paging, Reply, Request, Xml};
use super::{Bucket, Call, Object, World};

const NAMESPACE: &str = "http://s3.amazonaws.com/doc/2006-03-01/";
const KMS_KEY: &str = "x-amz-server-side-encryption-aws-kms-key-id";
const PAGING: Paging =
    Paging { token: "continuation-token", size: "max-keys", default: 1000, least: 1, most: 1000 };

/// Names the action, and adds `Bucket`, `Key`, and any `If-Match` and `Range` to the parameters.
pub fn identify(request: &Request, params: &mut BTreeMap<String, String>) -> &'static str {
    let path = percent_encoding::percent_decode_str(request.head.uri.path()).decode_utf8_lossy();
    let path = path.trim_start_matches('/');
    let (bucket, key) = path.split_once('/').unwrap_or((path, ""));
    let is_plain = params.keys().all(|name| name == "x-id");
    let action = match (request.head.method.as_str(), key) {
        ("HEAD", "") => "HeadBucket",
        ("GET", "") if params.contains_key("location") => "GetBucketLocation",
        ("GET", "") if params.contains_key("list-type") => "ListObjectsV2",
        ("HEAD", _) => "HeadObject",
        ("GET", key) if is_plain && !key.is_empty() => "GetObject",
        ("PUT", key) if is_plain && !key.is_empty() => "PutObject",
        ("DELETE", key) if is_plain && !key.is_empty() => "DeleteObject",
        ("GET", key) if params.contains_key("acl") && !key.is_empty() => "GetObjectAcl",
        ("GET", _) => "GetUnknown",
        _ => "Unknown",
    };
    params.extend([("Bucket".into(), bucket.into()), ("Key".into(), key.into())]);
    params.extend(request.header("if-match").map(|etag| ("If-Match".into(), etag.into())));
    params.extend(request.header("range").map(|range| ("Range".into(), range.into())));
    action
}

/// Redirects a call that was signed for another region than its bucket's.
pub fn check_region(world: &World, call: &Call) -> Result<(), Failure> {
    let is_regional = call.action != "GetBucketLocation" && !call.region.is_empty();
    if is_regional && bucket(world, call)?.region != call.region {
        let message =
            "The bucket you are attempting to access must be addressed using the specified endpoint.";
        return Err(Failure::new(301, "PermanentRedirect", message));
    }
    Ok(())
}

pub fn answer(world: &mut World, call: &Call, request: &Request) -> Answer {
    let bucket = bucket(world, call)?;
    match call.action.as_str() {
        "HeadBucket" => Ok(Reply::new(200, "application/xml", "")),
        "GetBucketLocation" => {
            let region = if bucket.region == "us-east-1" { "" } else { &bucket.region };
            Ok(Reply::xml(200, "LocationConstraint", NAMESPACE, Xml::default().raw(region)))
        }
        "GetObject" | "HeadObject" => get(world, bucket, call),
        "GetObjectAcl" => bucket.objects.get(call.param("Key")).map(acl).ok_or_else(no_such_key),
        "ListObjectsV2" => list(world, bucket, call),
        "PutObject" => put(world, call, request),
        "DeleteObject" => {
            world.bucket(call.param("Bucket")).objects.remove(call.param("Key"));
            Ok(Reply::new(204, "application/xml", ""))
        }
        _ => Err(Failure::invalid_action(call)),
    }
}

fn bucket<'a>(world: &'a World, call: &Call) -> Result<&'a Bucket, Failure> {
    let missing = || Failure::new(404, "NoSuchBucket", "The specified bucket does not exist");
    world.buckets.get(call.param("Bucket")).ok_or_else(missing)
}

fn no_such_key() -> Failure {
    Failure::new(404, "NoSuchKey", "The specified key does not exist.")
}

fn get(world: &World, bucket: &Bucket, call: &Call) -> Answer {
    let object = match bucket.objects.get(call.param("Key")) {
        Some(object) => object,
        // S3 answers 404 only to a caller who may list the bucket, and 403 to others.
        None if world.hides_missing_keys || world.faults.denied.contains("s3:ListBucket") => {
            return Err(Failure::new(403, "AccessDenied", "Access Denied"));
        }
        None => return Err(no_such_key()),
    };
    let range = call.param("Range").strip_prefix("bytes=").and_then(|range| range.split_once('-'));
    let range = range.and_then(|(first, last)| {
        Some(first.parse().ok()?..object.body.len().min(last.parse::<usize>().ok()? + 1))
    });
    let body = object.body.get(range.clone().unwrap_or(0..object.body.len()));
    let body =
        body.ok_or_else(|| Failure::new(416, "InvalidRange", "The requested range is not satisfiable"))?;
    let mut reply = object_reply(object, body.into());
    if let Some(range) = range {
        reply.status = 206;
        reply.headers.push((
            "content-range",
            format!("bytes {}-{}/{}", range.start, range.end - 1, object.body.len()),
        ));
    }
    reply.headers.push(("last-modified", world.http_date(object.modified)));
    reply.headers.push(("content-length", body.len().to_string()));
    Ok(reply)
}

fn object_reply(object: &Object, body: Vec<u8>) -> Reply {
    let mut reply = Reply::new(200, "application/octet-stream", body);
    reply.headers.push(("etag", object.etag.clone()));
    reply.headers.extend(object.encryption.clone().map(|kind| ("x-amz-server-side-encryption", kind)));
    reply.headers.extend(object.kms_key.clone().map(|key| (KMS_KEY, key)));
    reply
}

fn acl(object: &Object) -> Reply {
    let private = [("FULL_CONTROL".into(), "owner".into())].into();
    let grants = if object.grants.is_empty() { &private } else { &object.grants };
    let mut xml = Xml::default();
    xml.wrap("Owner", "ID", "owner").node("AccessControlList", |x| {
        x.each("Grant", grants, |x, (permission, id)| {
            x.raw(
                r#"<Grantee xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:type="CanonicalUser">"#,
            );
            x.text("ID", id).raw("</Grantee>").text("Permission", permission)
        });
    });
    Reply::xml(200, "AccessControlPolicy", NAMESPACE, &xml)
}

/// Reads headers such as `x-amz-grant-read: id="a", id="b"`.
fn grants(request: &Request) -> BTreeSet<(String, String)> {
    let granted = |permission: &'static str| {
        let name = format!("x-amz-grant-{}", permission.to_lowercase().replace('_', "-"));
        let ids = request.header(&name).unwrap_or_default().split('"').skip(1).step_by(2);
        ids.map(move |id| (permission.into(), id.into()))
    };
    ["FULL_CONTROL", "READ", "READ_ACP", "WRITE_ACP"].into_iter().flat_map(granted).collect()
}

fn list(world: &World, bucket: &Bucket, call: &Call) -> Answer {
    let (prefix, delimiter) = (call.param("prefix"), call.param("delimiter"));
    // An entry without an object is a common prefix.
    let mut entries = BTreeMap::new();
    for (key, object) in bucket.objects.iter().filter(|(key, _)| key.as_str() > call.param("start-after")) {
        let Some(rest) = key.strip_prefix(prefix) else { continue };
        if !delimiter.is_empty()
            && let Some(at) = rest.find(delimiter)
        {
            entries.insert(&key[..prefix.len() + at + delimiter.len()], None);
        } else {
            entries.insert(key.as_str(), Some(object));
        }
    }
    let (page, next) = PAGING.cut(world, call, entries, |(key, _)| key.to_string())?;
    let objects = page.iter().filter_map(|(key, object)| Some((key, (*object)?)));
    let folders = page.iter().filter(|(_, object)| object.is_none());
    let mut xml = Xml::default();
    xml.text("Name", call.param("Bucket"))
        .text("Prefix", prefix)
        .maybe("Delimiter", call.params.get("delimiter"))
        .text("KeyCount", page.len())
        .text("MaxKeys", call.params.get("max-keys").map_or("1000", String::as_str))
        .text("IsTruncated", next.is_some())
        .maybe("NextContinuationToken", next)
        .each("Contents", objects, |x, (key, object)| {
            x.text("Key", key)
                .text("LastModified", world.timestamp(object.modified))
                .text("ETag", &object.etag)
                .text("Size", object.body.len())
                .text("StorageClass", "STANDARD")
        })
        .each("CommonPrefixes", folders, |x, (folder, _)| x.text("Prefix", folder));
    Ok(Reply::xml(200, "ListBucketResult", NAMESPACE, &xml))
}

fn put(world: &mut World, call: &Call, request: &Request) -> Answer {
    let (bucket, key) = (call.param("Bucket"), call.param("Key"));
    let current = world.object(bucket, key).map(|object| object.etag.trim_matches('"'));
    let expected = request
        .header("if-match")
        .map(|etag| if world.wants_unquoted_if_match { etag } else { etag.trim_matches('"') });
    if expected.is_some() && current.is_none() {
        return Err(no_such_key());
    }
    if current.is_some()
        && (request.header("if-none-match").is_some() || expected.is_some() && expected != current)
    {
        let message = "At least one of the pre-conditions you specified did not hold";
        return Err(Failure::new(412, "PreconditionFailed", message));
    }
    let body = match request.header("x-amz-decoded-content-length") {
        Some(_) => unchunk(&request.body).ok_or_else(|| Failure::new(400, "IncompleteBody", "Bad chunk"))?,
        None => request.body.to_vec(),
    };
    let header = |name| request.header(name).map(String::from);
    let (encryption, acl) = (header("x-amz-server-side-encryption"), header("x-amz-acl"));
    let object =
        Object { encryption, acl, kms_key: header(KMS_KEY), grants: grants(request), ..Object::new(body) };
    let reply = object_reply(&object, Vec::new());
    world.bucket(bucket).objects.insert(key.into(), object);
    Ok(reply)
}

/// Decodes `aws-chunked`, in which SDKs send a body whose checksum trails it.
fn unchunk(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut body = Vec::new();
    loop {
        let (line, data) = rest.split_at(rest.iter().position(|byte| *byte == b'\n')? + 1);
        let size = usize::from_str_radix(str::from_utf8(line).ok()?.split([';', '\r']).next()?, 16).ok()?;
        if size == 0 {
            return Some(body);
        }
        body.extend(data.get(..size)?);
        rest = data.get(size + 2..)?;
    }
}
