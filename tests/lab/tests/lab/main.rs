//! The lab behaves as a cluster does, and its recorder notices harm.

mod cluster;
mod front;
mod recorder;

use std::io::{Read, Write};
use std::net::TcpStream;

use kops_lab::{Lab, Object};
use serde_json::{Value, json};

const FIRST: &str = "control-plane-us-east-1a";
const SECOND: &str = "control-plane-us-east-1b";

/// Sends an EC2 call with a made-up signature, and returns the answer.
fn ec2(url: &str, form: &str) -> String {
    let host = url.trim_start_matches("http://");
    let body = format!("Version=2016-11-15&{form}");
    let request = format!(
        "POST / HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\nContent-Length: {}\r\n\
         Content-Type: application/x-www-form-urlencoded\r\nAuthorization: AWS4-HMAC-SHA256 \
         Credential=AKIALAB/20250101/us-east-1/ec2/aws4_request, SignedHeaders=host, Signature=0\r\n\r\n{body}",
        body.len()
    );
    let mut stream = TcpStream::connect(host).expect("a connection");
    stream.write_all(request.as_bytes()).expect("a request");
    let mut answer = String::new();
    stream.read_to_string(&mut answer).expect("an answer");
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    answer
}

fn terminate(lab: &Lab, id: &str) {
    let (status, answer) =
        lab.aws().call(&format!("Version=2016-11-15&Action=TerminateInstances&InstanceId.1={id}"));
    assert_eq!(status, 200, "{answer}");
}

fn path(pod: &Value) -> String {
    format!("/api/v1/namespaces/{}/pods/{}", pod.namespace(), pod.name())
}

fn evict(lab: &Lab, pod: &Value) -> u16 {
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name()}});
    lab.request("POST", &format!("{}/eviction", path(pod)), eviction).0
}

/// All that kubectl prints, on either stream.
fn kubectl(lab: &Lab, args: &[&str]) -> String {
    let output = lab.kubectl(lab.home()).args(args).output().expect("kubectl runs");
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into()
}

#[track_caller]
fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
