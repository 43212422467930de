//! A small client for EC2's Query protocol.
//!
//! The SDK's EC2 crate needs over 8 GiB to compile and triples the build time, for the few actions that we
//! use. Settings, credentials, signing and connections are still the SDK's.

use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SigningSettings, sign},
    sign::v4::SigningParams,
};
use aws_smithy_async::time::TimeSource;
use aws_smithy_runtime_api::client::{http::HttpConnector, orchestrator::HttpRequest};
use aws_smithy_types::body::SdkBody;
use kops_model::{Fault, FaultKind};
use quick_xml::events::Event;
use serde::{Deserialize, de::DeserializeOwned};

use super::{element::Element, failure::Failure, session::Session};

const CONTENT_TYPE: &str = "application/x-www-form-urlencoded; charset=utf-8";

/// An action with its parameters.
#[derive(Debug, Clone)]
pub(crate) struct Query {
    action: &'static str,
    fields: Vec<(String, String)>,
    filters: usize,
}

impl Query {
    pub(crate) fn new(action: &'static str) -> Self {
        Self { action, fields: Vec::new(), filters: 0 }.with("Action", action).with("Version", "2016-11-15")
    }

    pub(crate) fn with(mut self, name: &str, value: &str) -> Self {
        self.fields.push((name.to_owned(), value.to_owned()));
        self
    }

    pub(crate) fn list(self, name: &str, values: &[&str]) -> Self {
        values.iter().zip(1..).fold(self, |query, (value, at)| query.with(&format!("{name}.{at}"), value))
    }

    pub(crate) fn filter(mut self, name: &str, values: &[&str]) -> Self {
        self.filters += 1;
        let filter = format!("Filter.{}", self.filters);
        self.with(&format!("{filter}.Name"), name).list(&format!("{filter}.Value"), values)
    }

    /// The `step` of this call's fault: its purpose, then its IAM action.
    pub(crate) fn step(&self, purpose: &str) -> String {
        format!("{purpose} (ec2:{})", self.action)
    }

    fn page(&self, token: Option<String>) -> Self {
        match token {
            Some(token) => self.clone().with("NextToken", &token),
            None => self.clone(),
        }
    }

    fn body(&self) -> String {
        form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.fields).finish()
    }
}

/// A list as EC2 writes it.
#[derive(Debug, Deserialize)]
pub(crate) struct Set<T> {
    #[serde(default = "Vec::new")]
    pub(crate) item: Vec<T>,
}

impl<T> Default for Set<T> {
    fn default() -> Self {
        Self { item: Vec::new() }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Tag {
    pub(crate) key: String,
    pub(crate) value: String,
}

/// One page of a listing. The list is required, so that a strange answer is not taken for an empty one.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Page<T> {
    #[serde(
        alias = "reservationSet",
        alias = "volumeSet",
        alias = "launchTemplates",
        alias = "launchTemplateVersionSet"
    )]
    pub(crate) list: Set<T>,
    next_token: Option<String>,
}

/// EC2 in one region.
#[derive(Debug)]
pub(crate) struct Ec2 {
    session: Session,
    region: String,
    url: String,
}

impl Ec2 {
    pub(crate) fn new(session: &Session, region: &str) -> Result<Self, Fault> {
        let config = session.config(region);
        let (fips, dual_stack) = (config.use_fips() == Some(true), config.use_dual_stack() == Some(true));
        let url = endpoint(session.endpoint("EC2"), region, fips, dual_stack)
            .map_err(|cause| Fault::new(FaultKind::Rejected, "choose an endpoint for EC2", cause))?;
        Ok(Self { session: session.clone(), region: region.to_owned(), url })
    }

    pub(crate) async fn read<T: DeserializeOwned>(&self, purpose: &str, query: &Query) -> Result<T, Failure> {
        self.session.read(&query.step(purpose), || self.send(query)).await
    }

    pub(crate) async fn read_optional<T: DeserializeOwned>(
        &self,
        purpose: &str,
        query: &Query,
    ) -> Result<T, Failure> {
        self.session.read_optional(&query.step(purpose), || self.send(query)).await
    }

    pub(crate) async fn list<T: DeserializeOwned>(
        &self,
        purpose: &str,
        query: &Query,
    ) -> Result<Vec<T>, Failure> {
        let page = |token: Option<String>| async move {
            let query = query.page(token);
            self.send(&query).await.map(|page: Page<T>| (page.list.item, page.next_token))
        };
        self.session.read_pages(&query.step(purpose), page).await
    }

    pub(crate) async fn write(&self, purpose: &str, query: &Query) -> Result<(), Failure> {
        self.session.write(&query.step(purpose), self.send(query)).await
    }

    /// Like [`Ec2::list`], for the items of the list called `set`, whatever fields they have.
    pub(crate) async fn list_elements(
        &self,
        purpose: &str,
        query: &Query,
        set: &str,
    ) -> Result<Vec<Element>, Failure> {
        let page = |token: Option<String>| async move {
            let query = query.page(token);
            let page: Element = self.send(&query).await?;
            let next = page.text("nextToken").map(str::to_owned);
            let missing =
                || Failure::new(FaultKind::Transient, format!("the answer cannot be read: it has no {set}"));
            Ok::<_, Failure>((page.into_items(set).ok_or_else(missing)?, next))
        };
        self.session.read_pages(&query.step(purpose), page).await
    }

    async fn send<T: DeserializeOwned>(&self, query: &Query) -> Result<T, Failure> {
        let credentials = self.session.credentials.get().await?;
        let request = self
            .signed(query, credentials)
            .map_err(|error| Failure::caused_by(FaultKind::Rejected, &*error))?;
        let response = self.session.transport.call(request).await.map_err(|error| Failure::broken(&error))?;
        let text = String::from_utf8_lossy(response.body().bytes().unwrap_or_default());
        if response.status().is_success() {
            parse(query.action, &text)
        } else {
            Err(parse_error(response.status().as_u16(), &text, response.headers().get("x-amzn-requestid")))
        }
    }

    fn signed(
        &self,
        query: &Query,
        credentials: aws_credential_types::Credentials,
    ) -> Result<HttpRequest, Box<dyn std::error::Error>> {
        let (body, identity) = (query.body(), credentials.into());
        let params = SigningParams::builder()
            .identity(&identity)
            .region(&self.region)
            .name("ec2")
            .time(self.session.transport.clock.now())
            .settings(SigningSettings::default())
            .build()?;
        let headers = [("content-type", CONTENT_TYPE)].into_iter();
        let signable =
            SignableRequest::new("POST", &self.url, headers, SignableBody::Bytes(body.as_bytes()))?;
        let (signature, _) = sign(signable, &params.into())?.into_parts();
        let request = http::Request::post(&self.url)
            .header("content-type", CONTENT_TYPE)
            .header("content-length", body.len())
            .header("user-agent", concat!("kops-plugins/", env!("CARGO_PKG_VERSION")));
        let request = signature.headers().fold(request, |request, (name, value)| request.header(name, value));
        Ok(request.body(SdkBody::from(body))?.try_into()?)
    }
}

/// Reads the answer to `action`. A page from a proxy or a captive portal is no success, whatever its status.
pub(crate) fn parse<T: DeserializeOwned>(action: &str, text: &str) -> Result<T, Failure> {
    let unreadable =
        |why: String| Failure::new(FaultKind::Transient, format!("the answer cannot be read: {why}"));
    let (mut reader, root) = (quick_xml::Reader::from_str(text), format!("{action}Response"));
    loop {
        match reader.read_event() {
            Ok(Event::Start(tag) | Event::Empty(tag)) if tag.local_name().as_ref() == root => break,
            Ok(Event::Decl(_) | Event::Text(_) | Event::Comment(_)) => {}
            _ => return Err(unreadable(format!("it is no {root}"))),
        }
    }
    quick_xml::de::from_str(text).map_err(|error| unreadable(error.to_string()))
}

fn parse_error(status: u16, text: &str, request: Option<&str>) -> Failure {
    /// `Response`, `Errors` and `Error` in one, since gateways in front of EC2 leave out the middle one.
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "PascalCase")]
    struct Element {
        #[serde(rename = "Errors", alias = "Error")]
        inner: Vec<Element>,
        code: String,
        message: String,
        #[serde(rename = "RequestID", alias = "RequestId")]
        request: Option<String>,
    }
    let root: Element = quick_xml::de::from_str(text).unwrap_or_default();
    let error = std::iter::successors(Some(&root), |element| element.inner.first()).last().unwrap_or(&root);
    Failure::from_response(status, &error.code, &error.message, root.request.as_deref().or(request))
}

/// Each partition's prefix of regions, its domain and its dual-stack domain.
const PARTITIONS: [(&str, &str, &str); 6] = [
    ("cn-", "amazonaws.com.cn", "api.amazonwebservices.com.cn"),
    ("eusc-", "amazonaws.eu", "api.amazonwebservices.eu"),
    ("us-iso-", "c2s.ic.gov", "api.aws.ic.gov"),
    ("us-isob-", "sc2s.sgov.gov", "api.aws.scloud"),
    ("us-isof-", "csp.hci.ic.gov", "api.aws.hci.ic.gov"),
    ("eu-isoe-", "cloud.adc-e.uk", "api.cloud-aws.adc-e.uk"),
];

fn endpoint(custom: Option<String>, region: &str, fips: bool, dual_stack: bool) -> Result<String, String> {
    if region.is_empty() || !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return Err(format!("{region:?} is not the name of a region"));
    }
    if let Some(url) = custom {
        if fips || dual_stack {
            return Err(format!("the endpoint {url} cannot be combined with FIPS or dual-stack"));
        }
        return match url.parse::<http::Uri>() {
            Ok(uri) if matches!(uri.scheme_str(), Some("http" | "https")) => Ok(uri.to_string()),
            _ => Err(format!("the endpoint {url:?} is not an http or https URL; check AWS_ENDPOINT_URL")),
        };
    }
    let partition = PARTITIONS.into_iter().find(|(prefix, ..)| region.starts_with(prefix));
    let (_, plain, dual) = partition.unwrap_or(("", "amazonaws.com", "api.aws"));
    // GovCloud's ordinary endpoints are its FIPS ones.
    let host = if fips && (dual_stack || !region.starts_with("us-gov-")) { "ec2-fips" } else { "ec2" };
    Ok(format!("https://{host}.{region}.{}/", if dual_stack { dual } else { plain }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_follow_partition_fips_and_dual_stack() {
        for (region, fips, dual_stack, host) in [
            ("eu-west-1", false, false, "ec2.eu-west-1.amazonaws.com"),
            ("us-east-1", true, false, "ec2-fips.us-east-1.amazonaws.com"),
            ("us-east-1", false, true, "ec2.us-east-1.api.aws"),
            ("cn-north-1", false, false, "ec2.cn-north-1.amazonaws.com.cn"),
            ("us-gov-west-1", true, false, "ec2.us-gov-west-1.amazonaws.com"),
            ("us-gov-west-1", true, true, "ec2-fips.us-gov-west-1.api.aws"),
            ("us-isob-east-1", false, false, "ec2.us-isob-east-1.sc2s.sgov.gov"),
        ] {
            assert_eq!(endpoint(None, region, fips, dual_stack).unwrap(), format!("https://{host}/"));
        }
    }

    #[test]
    fn unusable_endpoint_settings_are_refused() {
        let custom = |url: &str, fips| endpoint(Some(url.into()), "us-east-1", fips, false);
        assert_eq!(custom("http://127.0.0.1:1", false).unwrap(), "http://127.0.0.1:1/");
        assert!(custom("http://127.0.0.1:1", true).unwrap_err().contains("FIPS"));
        assert!(custom("127.0.0.1:1", false).unwrap_err().contains("not an http"));
        assert!(endpoint(None, "example.com/", false, false).unwrap_err().contains("region"));
    }

    #[test]
    fn lists_and_filters_count_from_one() {
        assert_eq!(
            Query::new("A").filter("tag:k", &["a b", "c"]).filter("n", &["&"]).body(),
            "Action=A&Version=2016-11-15&Filter.1.Name=tag%3Ak&Filter.1.Value.1=a+b&Filter.1.Value.2=c\
             &Filter.2.Name=n&Filter.2.Value.1=%26"
        );
    }

    #[test]
    fn a_refusal_gives_its_code_message_and_request() {
        let text = "<Response><Errors><Error><Code>C</Code><Message>a &amp; b</Message></Error></Errors>\
                    <RequestID>r</RequestID></Response>";
        assert_eq!(parse_error(400, text, None).to_string(), "C: a & b (request id r)");
        assert_eq!(parse_error(502, "Bad Gateway", None).to_string(), "HTTP 502");
    }

    #[test]
    fn a_strange_answer_is_neither_a_success_nor_an_empty_list() {
        assert!(
            parse::<()>("A", "<?xml version=\"1.0\"?>\n<AResponse><return>true</return></AResponse>").is_ok()
        );
        assert!(parse::<()>("A", "<html>Welcome</html>").is_err());
        assert!(parse::<Page<String>>("A", "<AResponse/>").is_err());
        assert!(parse::<Page<String>>("A", "<AResponse><volumeSet><item>a</item>").is_err());
    }
}
