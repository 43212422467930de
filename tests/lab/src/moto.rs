//! moto, an AWS that we did not write.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use ring::{digest, hmac};

use crate::process::{Scratch, Server};
use crate::{Lab, or_panic, tools};

/// A moto server on loopback, stopped when dropped.
pub struct Moto {
    url: String,
    /// The id and secret that sign our own calls.
    key: (String, String),
    _server: Server,
    _scratch: Scratch,
}

impl Moto {
    /// Starts moto with these variables, such as `INITIAL_NO_AUTH_ACTION_COUNT`, installing it on first use.
    ///
    /// Panics if it cannot.
    pub fn start(env: &[(&str, &str)]) -> Self {
        Self::try_start(env).unwrap_or_else(|error| panic!("could not start moto: {error:#}"))
    }

    /// The value for `AWS_ENDPOINT_URL`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The text of the first element with this name in an answer.
    pub fn element<'a>(xml: &'a str, name: &str) -> &'a str {
        let (_, rest) = xml.split_once(&format!("<{name}>")).unwrap_or_else(|| panic!("no {name} in {xml}"));
        rest.split('<').next().unwrap_or(rest)
    }

    /// Makes a call of the Query protocol, such as `ec2:DescribeInstances`, and returns the XML of its
    /// answer. Panics unless it succeeds.
    #[track_caller]
    pub fn call(&self, action: &str, params: &[(&str, &str)]) -> String {
        let (service, action) = or_panic(action.split_once(':').context("the action names no service"));
        let mut form = form_urlencoded::Serializer::new(String::new());
        let body = form.append_pair("Action", action).extend_pairs(params).finish();
        let headers =
            format!("Content-Type: application/x-www-form-urlencoded\r\n{}", self.sign(service, &body));
        or_panic(self.post("/", &headers, &body).with_context(|| format!("moto refused {action}")))
    }

    /// Has moto check the signature and the rights of every later call. Ours use this id and secret.
    pub fn check_signatures(&mut self, key: (String, String)) {
        self.key = key;
        or_panic(self.post("/moto-api/reset-auth", "Content-Type: text/plain\r\n", "0"));
    }

    fn host(&self) -> &str {
        self.url.trim_start_matches("http://")
    }

    /// The headers of Signature Version 4.
    fn sign(&self, service: &str, body: &str) -> String {
        let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        let hash = |text: &str| hex(digest::digest(&digest::SHA256, text.as_bytes()).as_ref());
        let (id, secret) = &self.key;
        let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string();
        let scope = format!("{}/{}/{service}/aws4_request", &time[..8], Lab::REGION);
        let request =
            format!("POST\n/\n\nhost:{}\nx-amz-date:{time}\n\nhost;x-amz-date\n{}", self.host(), hash(body));
        let signed = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", hash(&request));
        let signature =
            scope.split('/').chain([&*signed]).fold(format!("AWS4{secret}").into_bytes(), |key, part| {
                hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes()).as_ref().to_vec()
            });
        format!(
            "X-Amz-Date: {time}\r\nAuthorization: AWS4-HMAC-SHA256 Credential={id}/{scope}, \
             SignedHeaders=host;x-amz-date, Signature={}\r\n",
            hex(&signature)
        )
    }

    fn post(&self, path: &str, headers: &str, body: &str) -> Result<String> {
        let (host, length) = (self.host(), body.len());
        let mut stream = TcpStream::connect(host)?;
        stream.set_read_timeout(Some(Lab::TIMEOUT))?;
        let head = format!("POST {path} HTTP/1.0\r\nHost: {host}\r\nContent-Length: {length}\r\n{headers}");
        stream.write_all(format!("{head}\r\n{body}").as_bytes())?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer)?;
        let (head, body) = answer.split_once("\r\n\r\n").context("the answer has no body")?;
        ensure!(head.split(' ').nth(1) == Some("200"), "{answer}");
        Ok(body.into())
    }

    fn try_start(env: &[(&str, &str)]) -> Result<Self> {
        let scratch = Scratch::new()?;
        let log = scratch.path().join("moto.log");
        let mut command = Command::new(tools::moto_python()?);
        command.args(["-m", "moto.server", "-H", "127.0.0.1", "-p", "0"]).env_clear();
        command
            .env("HOME", scratch.path())
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .envs(env.iter().copied());
        let mut server = Server::start(command, log.clone())?;
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            // It picks a free port itself, and names it once it listens.
            let said = fs::read_to_string(&log)?;
            if let Some((url, _)) = said.split_once("Running on ").and_then(|(_, rest)| rest.split_once('\n'))
            {
                let key = ("AKIALAB".into(), "lab".into());
                return Ok(Self { url: url.trim().into(), key, _server: server, _scratch: scratch });
            }
            server.ensure_running()?;
            ensure!(Instant::now() < deadline, "it did not listen in time, and said: {said}");
            thread::sleep(Duration::from_millis(50));
        }
    }
}
