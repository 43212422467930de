//! The baseline for validation: all pods as protobuf in pages of 500, which is how kOps lists them.
//!
//! It goes straight to the API server and decodes no pod, so no client could list them this way faster.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kops_lab::Lab;

use crate::measure::Cost;

/// Lists the pods once. Fails unless there are `expected` of them.
pub fn measure(lab: &Lab, expected: usize) -> Result<Cost> {
    let (began, mut next, mut pods, mut bytes) = (Instant::now(), String::new(), 0, 0);
    loop {
        let path = format!("/api/v1/pods?limit=500&continue={next}");
        let page = lab.download(&path, "application/vnd.kubernetes.protobuf");
        bytes += page.len();
        let envelope = page.strip_prefix(b"k8s\0").context("the answer is not protobuf")?;
        // The field numbers are those of `Unknown.raw`, `PodList.items`, `.metadata` and `ListMeta.continue`.
        let list = fields(envelope, 2).next().context("the answer holds no list")?;
        pods += fields(list, 2).count();
        next =
            String::from_utf8(fields(list, 1).flat_map(|meta| fields(meta, 3)).flatten().copied().collect())?;
        if next.is_empty() {
            ensure!(pods == expected, "listed {pods} pods of {expected}");
            let wall = began.elapsed().as_secs_f64();
            return Ok(Cost { wall, api_bytes: Some(bytes as f64), ..Cost::default() });
        }
    }
}

/// The values of a length-delimited field, in a message whose only other fields are integers.
fn fields(mut message: &[u8], number: usize) -> impl Iterator<Item = &[u8]> {
    const DELIMITED: usize = 2;
    std::iter::from_fn(move || {
        loop {
            let (key, size) = (varint(&mut message)?, varint(&mut message)?);
            if key & 7 == DELIMITED {
                let value = message.split_off(..size)?;
                if key >> 3 == number {
                    return Some(value);
                }
            }
        }
    })
}

fn varint(bytes: &mut &[u8]) -> Option<usize> {
    let last = bytes.iter().position(|byte| byte & 0x80 == 0)?;
    Some(bytes.split_off(..=last)?.iter().rev().fold(0, |sum, byte| sum << 7 | usize::from(byte & 0x7f)))
}
