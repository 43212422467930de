//! What the protocols have in common: reading requests, paging, and writing XML and errors.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::time::{Instant, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;

use super::{Call, Tags, World, s3};

const REQUEST_ID: &str = "7a62c49f-347e-4fc4-9331-6e8eec1ab0c5";
pub const CLASSIC_VERSION: &str = "2012-06-01";

pub type Answer = Result<Reply, Failure>;

pub struct Request {
    pub head: http::request::Parts,
    pub body: Bytes,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }

    pub fn accepts_gzip(&self) -> bool {
        self.header("accept-encoding").is_some_and(|all| all.split(',').any(|one| one.trim() == "gzip"))
    }

    pub fn call(&self) -> Call {
        // Credential=KEY/DATE/REGION/SERVICE/aws4_request
        let scope = self.header("authorization").and_then(|value| value.split_once("Credential="));
        let scope = |n| scope.and_then(|(_, scope)| scope.split('/').nth(n)).unwrap_or_default();
        let query = self.head.uri.query().unwrap_or_default();
        let mut params: BTreeMap<_, _> = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        if self.head.method == http::Method::POST {
            params.extend(form_urlencoded::parse(&self.body).into_owned());
        }
        let (service, action) = if let Some(action) = params.remove("Action") {
            let service = match params.get("Version").map(String::as_str) {
                Some("2011-01-01") => "autoscaling",
                Some("2016-11-15") => "ec2",
                Some(CLASSIC_VERSION | "2015-12-01") => "elasticloadbalancing",
                Some("2011-06-15") => "sts",
                _ => scope(3),
            };
            (service, action)
        } else if self.head.uri.path() == "/federation/credentials" {
            ("sso", "GetRoleCredentials".into())
        } else if matches!(scope(3), "s3" | "") {
            ("s3", s3::identify(self, &mut params).into())
        } else {
            (scope(3), "Unknown".into())
        };
        let (access_key, region) = (scope(0).into(), scope(2).into());
        Call { service: service.into(), action, params, access_key, region, status: 0, at: Instant::now() }
    }
}

impl Call {
    /// The parameter's value; empty if it was not sent.
    pub fn param(&self, name: &str) -> &str {
        self.params.get(name).map_or("", String::as_str)
    }

    pub(super) fn flag(&self, name: &str) -> bool {
        self.param(name) == "true"
    }

    /// The values of `<prefix>.1<suffix>`, `<prefix>.2<suffix>` and so on.
    pub(super) fn list(&self, prefix: &str, suffix: &str) -> Vec<&str> {
        (1..).map_while(|n| self.params.get(&format!("{prefix}.{n}{suffix}"))).map(String::as_str).collect()
    }

    /// Each filter's name and values.
    pub(super) fn filters(&self, prefix: &str, values: &str) -> Vec<(&str, Vec<&str>)> {
        let names = self.list(prefix, ".Name").into_iter().zip(1..);
        names.map(|(name, n)| (name, self.list(&format!("{prefix}.{n}.{values}"), ""))).collect()
    }
}

/// What a filter on tags compares its values with; `None` if `filter` is not about tags.
pub fn tag_values<'a>(tags: &'a Tags, filter: &str) -> Option<Vec<&'a str>> {
    Some(match filter {
        "tag-key" => tags.keys().map(String::as_str).collect(),
        "tag-value" => tags.values().map(String::as_str).collect(),
        _ => tags.get(filter.strip_prefix("tag:")?).map(String::as_str).into_iter().collect(),
    })
}

/// How one action is paged.
pub struct Paging {
    pub token: &'static str,
    pub size: &'static str,
    pub default: usize,
    pub least: usize,
    pub most: usize,
}

impl Paging {
    /// Cuts a page from `items`, which are sorted by `key`, and gives the next token. A token holds a key
    /// rather than an offset, so that a list that changes between pages neither skips nor repeats.
    pub fn cut<T>(
        &self,
        world: &World,
        call: &Call,
        items: impl IntoIterator<Item = T>,
        key: impl Fn(&T) -> String,
    ) -> Result<(Vec<T>, Option<String>), Failure> {
        let size = match call.param(self.size) {
            "" => self.default,
            size => {
                size.parse().ok().filter(|size| (self.least..=self.most).contains(size)).ok_or_else(|| {
                    Failure::invalid(
                        call,
                        format!("{} must be between {} and {}", self.size, self.least, self.most),
                    )
                })?
            }
        };
        let from = BASE64.decode(call.param(self.token));
        let from = from.map_err(|_| Failure::invalid(call, format!("{} is not valid", self.token)))?;
        let mut rest = items.into_iter().skip_while(|item| key(item).as_bytes() < from.as_slice());
        let page = rest.by_ref().take(size.min(world.faults.page_size.unwrap_or(size)).max(1)).collect();
        Ok((page, rest.next().map(|next| BASE64.encode(key(&next)))))
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn new(status: u16, content_type: &str, body: impl Into<Vec<u8>>) -> Self {
        let headers = [("content-type", content_type), ("x-amzn-requestid", REQUEST_ID)];
        Self { status, headers: headers.map(|(name, value)| (name, value.into())).into(), body: body.into() }
    }

    pub fn xml(status: u16, root: &str, namespace: &str, content: &Xml) -> Self {
        let xmlns = if namespace.is_empty() { String::new() } else { format!(" xmlns=\"{namespace}\"") };
        let body =
            format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<{root}{xmlns}>{}</{root}>", content.0);
        Self::new(status, "text/xml", body)
    }

    pub fn gzip(&mut self) {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        self.body = std::io::Write::write_all(&mut encoder, &self.body)
            .and_then(|()| encoder.finish())
            .expect("writing to memory cannot fail");
        self.headers.push(("content-encoding", "gzip".into()));
    }

    /// Wraps a result in the envelope of EC2, or of the other query services.
    pub fn query(call: &Call, result: &Xml) -> Self {
        let mut xml = Xml::default();
        if call.service == "ec2" {
            xml.text("requestId", REQUEST_ID).0.push_str(&result.0);
        } else {
            xml.node(&format!("{}Result", call.action), |x| x.0.push_str(&result.0));
            xml.wrap("ResponseMetadata", "RequestId", REQUEST_ID);
        }
        Self::xml(200, &format!("{}Response", call.action), &namespace(call), &xml)
    }
}

fn namespace(call: &Call) -> String {
    format!("http://{}.amazonaws.com/doc/{}/", call.service, call.param("Version"))
}

pub struct Failure {
    status: u16,
    code: &'static str,
    message: String,
}

impl Failure {
    pub fn new(status: u16, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into() }
    }

    /// The service's error for a bad parameter.
    pub fn invalid(call: &Call, message: impl Into<String>) -> Self {
        let code = match call.service.as_str() {
            "ec2" => "InvalidParameterValue",
            "s3" => "InvalidArgument",
            _ => "ValidationError",
        };
        Self::new(400, code, message)
    }

    pub fn invalid_action(call: &Call) -> Self {
        Self::new(
            400,
            "InvalidAction",
            format!("The action {} is not valid for this web service.", call.action),
        )
    }

    pub fn reply(&self, call: &Call) -> Reply {
        let mut xml = Xml::default();
        let detail = |x: &mut Xml| {
            x.text("Code", self.code).text("Message", &self.message);
        };
        match call.service.as_str() {
            "sso" => {
                let body = serde_json::json!({ "message": self.message }).to_string();
                let mut reply = Reply::new(self.status, "application/json", body);
                reply.headers.push(("x-amzn-errortype", self.code.into()));
                reply
            }
            "s3" => {
                detail(&mut xml);
                Reply::xml(self.status, "Error", "", xml.text("RequestId", REQUEST_ID))
            }
            "ec2" => {
                xml.node("Errors", |x| _ = x.node("Error", detail));
                Reply::xml(self.status, "Response", "", xml.text("RequestID", REQUEST_ID))
            }
            _ => {
                xml.node("Error", |x| {
                    detail(x.text("Type", if self.status < 500 { "Sender" } else { "Receiver" }))
                });
                Reply::xml(self.status, "ErrorResponse", &namespace(call), xml.text("RequestId", REQUEST_ID))
            }
        }
    }
}

/// A run of XML elements.
#[derive(Default)]
pub struct Xml(String);

impl Xml {
    pub fn node(&mut self, name: &str, content: impl FnOnce(&mut Self)) -> &mut Self {
        self.0.extend(["<", name, ">"]);
        content(self);
        self.0.extend(["</", name, ">"]);
        self
    }

    pub fn text(&mut self, name: &str, value: impl Display) -> &mut Self {
        self.node(name, |x| {
            let start = x.0.len();
            let _ = write!(x.0, "{value}");
            let text = &x.0.as_bytes()[start..];
            if text.contains(&b'&') || text.contains(&b'<') || text.contains(&b'>') || text.contains(&b'"') {
                let text = x.0.split_off(start).replace('&', "&amp;").replace('"', "&quot;");
                x.0.push_str(&text.replace('<', "&lt;").replace('>', "&gt;"));
            }
        })
    }

    pub fn maybe(&mut self, name: &str, value: Option<impl Display>) -> &mut Self {
        match value {
            Some(value) => self.text(name, value),
            None => self,
        }
    }

    /// An element that holds one text element.
    pub fn wrap(&mut self, outer: &str, name: &str, value: impl Display) -> &mut Self {
        self.node(outer, |x| _ = x.text(name, value))
    }

    /// Elements that never vary, already written as XML.
    pub fn raw(&mut self, xml: &str) -> &mut Self {
        self.0.push_str(xml);
        self
    }

    /// One element called `name` per item.
    pub fn each<T>(
        &mut self,
        name: &str,
        items: impl IntoIterator<Item = T>,
        write: impl Fn(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        for item in items {
            self.node(name, |x| _ = write(x, item));
        }
        self
    }

    /// A list as the query services write it.
    pub fn members<T>(
        &mut self,
        name: &str,
        items: impl IntoIterator<Item = T>,
        write: impl Fn(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        self.node(name, |x| _ = x.each("member", items, write))
    }

    /// A list of strings as the query services write it.
    pub fn strings(&mut self, name: &str, items: impl IntoIterator<Item = impl Display>) -> &mut Self {
        self.node(name, |x| items.into_iter().for_each(|item| _ = x.text("member", item)))
    }

    /// A list as EC2 writes it.
    pub fn items<T>(
        &mut self,
        name: &str,
        items: impl IntoIterator<Item = T>,
        write: impl Fn(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        self.node(name, |x| _ = x.each("item", items, write))
    }
}

impl World {
    /// What AWS's clock shows when this machine's shows `time`.
    pub(super) fn aws_time(&self, time: SystemTime) -> jiff::Timestamp {
        jiff::Timestamp::try_from(time).unwrap_or_default()
            + jiff::SignedDuration::from_secs(self.clock_ahead_seconds)
    }

    /// ISO 8601 with milliseconds.
    pub(super) fn timestamp(&self, time: SystemTime) -> String {
        format!("{:.3}", self.aws_time(time))
    }

    pub(super) fn http_date(&self, time: SystemTime) -> String {
        self.aws_time(time).strftime("%a, %d %b %Y %H:%M:%S GMT").to_string()
    }
}
