//! Finds the user's OpenStack credentials, and turns them into Keystone's request for a token.
//!
//! The first of these that is set is used: `OS_AUTH_URL` with the other `OS_` variables, the entry `OS_CLOUD`
//! of `clouds.yaml`, and kOps' own file.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
};

use kops_model::{Fault, FaultKind, variable, yaml};
use serde::Deserialize;
use serde_json::{Value, json};

/// kOps' file has these keys in its section `Default`.
const KOPS_KEYS: [(&str, &str); 8] = [
    ("identity", "auth_url"),
    ("user", "username"),
    ("user_id", "user_id"),
    ("password", "password"),
    ("domain_id", "domain_id"),
    ("domain_name", "domain_name"),
    ("tenant_id", "project_id"),
    ("tenant_name", "project_name"),
];

/// The settings, under the names that `clouds.yaml` has for them.
pub(super) struct Settings {
    /// Where they are from, for messages.
    pub(super) source: String,
    values: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct CloudsFile {
    #[serde(default, deserialize_with = "yaml::or_default")]
    clouds: BTreeMap<String, CloudEntry>,
}

/// Each value is read as text, since a password or an id may look like a number.
#[derive(Deserialize)]
struct CloudEntry {
    #[serde(default, deserialize_with = "yaml::or_default")]
    auth: BTreeMap<String, Option<String>>,
    region_name: Option<String>,
    interface: Option<String>,
    cacert: Option<String>,
    verify: Option<String>,
}

fn unusable(source: &str, cause: impl ToString) -> Fault {
    Fault::new(
        FaultKind::Credentials,
        format!("read the OpenStack credentials in {source}"),
        cause.to_string(),
    )
}

fn read(path: &Path) -> Result<Vec<u8>, Fault> {
    fs::read(path).map_err(|error| unusable(&path.display().to_string(), error))
}

/// The first file of this name in the folders where OpenStack's own client looks.
fn find_file(variable_name: &str, name: &str) -> Option<PathBuf> {
    let config = variable::path("XDG_CONFIG_HOME").or_else(|| Some(env::home_dir()?.join(".config")));
    let folders = [Some(".".into()), config.map(|it| it.join("openstack")), Some("/etc/openstack".into())];
    let mut paths = folders.into_iter().flatten().map(|folder: PathBuf| folder.join(name));
    variable::path(variable_name).or_else(|| paths.find(|path| path.exists()))
}

impl Settings {
    pub(super) fn find() -> Result<Self, Fault> {
        let variables = env::vars_os().filter_map(|(name, value)| {
            Some((name.to_str()?.strip_prefix("OS_")?.to_lowercase(), value.into_string().ok()?))
        });
        let variables = Self::new("the OS_ variables", variables);
        if variables.get(&["auth_url"]).is_some() {
            return Ok(variables);
        }
        let mut settings = match variables.get(&["cloud"]) {
            Some(name) => Self::from_clouds_yaml(name)?,
            None => Self::from_kops_file()?,
        };
        let overrides = ["region_name", "interface", "cacert"];
        settings
            .values
            .extend(variables.values.into_iter().filter(|(key, _)| overrides.contains(&key.as_str())));
        Ok(settings)
    }

    fn new(source: &str, values: impl IntoIterator<Item = (String, String)>) -> Self {
        Self {
            source: source.into(),
            values: values.into_iter().filter(|(_, value)| !value.is_empty()).collect(),
        }
    }

    fn from_clouds_yaml(name: &str) -> Result<Self, Fault> {
        let Some(path) = find_file("OS_CLIENT_CONFIG_FILE", "clouds.yaml") else {
            return Err(unusable(
                "clouds.yaml",
                "OS_CLOUD is set, and there is no such file; set OS_CLIENT_CONFIG_FILE",
            ));
        };
        let source = path.display().to_string();
        let entry = |path: &Path| {
            cloud_entry(&read(path)?, name).map_err(|error| unusable(&path.display().to_string(), error))
        };
        let mut values =
            entry(&path)?.ok_or_else(|| unusable(&source, format!("it has no cloud {name:?}")))?;
        if let Some(secrets) = find_file("OS_CLIENT_SECURE_FILE", "secure.yaml") {
            values.extend(entry(&secrets)?.into_iter().flatten());
        }
        Ok(Self::new(&source, values))
    }

    fn from_kops_file() -> Result<Self, Fault> {
        let default =
            || env::home_dir().map(|home| home.join(".openstack/config")).filter(|path| path.exists());
        let Some(path) = variable::path("OPENSTACK_CREDENTIAL_FILE").or_else(default) else {
            let cause = "there are none; set OS_AUTH_URL and the other OS_ variables, or OS_CLOUD";
            return Err(Fault::new(FaultKind::Credentials, "find OpenStack credentials", cause));
        };
        let source = path.display().to_string();
        let values = kops_file(&read(&path)?).map_err(|error| unusable(&source, error))?;
        Ok(Self::new(&source, values))
    }

    /// The first of `keys` that is set.
    pub(super) fn get(&self, keys: &[&str]) -> Option<&str> {
        keys.iter().find_map(|key| self.values.get(*key)).map(String::as_str)
    }

    fn require(&self, keys: &[&str]) -> Result<&str, Fault> {
        self.get(keys).ok_or_else(|| unusable(&self.source, format!("{} is not set", keys[0])))
    }

    /// Keystone's URL, ending in `/v3`.
    pub(super) fn keystone(&self) -> Result<String, Fault> {
        Ok(format!("{}/v3", self.require(&["auth_url"])?.trim_end_matches('/').trim_end_matches("/v3")))
    }

    /// The body of `POST /auth/tokens`.
    pub(super) fn token_request(&self) -> Result<Value, Fault> {
        if let Some(secret) = self.get(&["application_credential_secret"]) {
            let credential = match self.get(&["application_credential_name"]) {
                Some(name) if self.get(&["application_credential_id"]).is_none() => {
                    json!({"name": name, "user": self.user()?, "secret": secret})
                }
                _ => json!({"id": self.require(&["application_credential_id"])?, "secret": secret}),
            };
            // It has its project in it, and is refused if it asks for one.
            let identity =
                json!({"methods": ["application_credential"], "application_credential": credential});
            return Ok(json!({"auth": {"identity": identity}}));
        }
        let mut user = self.user()?;
        user["password"] = self.require(&["password"])?.into();
        let project = match self.get(&["project_id", "tenant_id"]) {
            Some(id) => json!({"id": id}),
            None => {
                json!({"name": self.require(&["project_name", "tenant_name"])?, "domain": self.domain("project")?})
            }
        };
        let identity = json!({"methods": ["password"], "password": {"user": user}});
        Ok(json!({"auth": {"identity": identity, "scope": {"project": project}}}))
    }

    fn user(&self) -> Result<Value, Fault> {
        Ok(match self.get(&["user_id", "userid"]) {
            Some(id) => json!({"id": id}),
            None => json!({"name": self.require(&["username"])?, "domain": self.domain("user")?}),
        })
    }

    /// The domain of the `user` or the `project`. kOps has one for both, and downloaded files often name
    /// only the user's.
    fn domain(&self, owner: &str) -> Result<Value, Fault> {
        let prefixes = [&format!("{owner}_domain"), "domain", "default_domain", "user_domain"];
        let found = prefixes
            .into_iter()
            .flat_map(|prefix| ["id", "name"].map(|field| (prefix, field)))
            .find_map(|(prefix, field)| Some(json!({field: self.get(&[&format!("{prefix}_{field}")])?})));
        found.ok_or_else(|| {
            unusable(&self.source, format!("neither domain_name nor {owner}_domain_name is set"))
        })
    }
}

fn cloud_entry(bytes: &[u8], name: &str) -> Result<Option<Vec<(String, String)>>, yaml::YamlError> {
    let file: Option<CloudsFile> = yaml::parse(bytes)?;
    Ok(file.and_then(|mut file| file.clouds.remove(name)).map(|entry| {
        let CloudEntry { auth, region_name, interface, cacert, verify } = entry;
        let others =
            [("region_name", region_name), ("interface", interface), ("cacert", cacert), ("verify", verify)];
        let all = auth.into_iter().chain(others.map(|(key, value)| (key.to_owned(), value)));
        all.filter_map(|(key, value)| Some((key, value?))).collect()
    }))
}

fn kops_file(bytes: &[u8]) -> Result<Vec<(String, String)>, String> {
    let text = yaml::decode(bytes).map_err(|error| error.to_string())?;
    let file = ini::Ini::load_from_str_noescape(&text)
        .map_err(|error| format!("it is not an INI file (line {})", error.line))?;
    let default = KOPS_KEYS.into_iter().map(|(key, name)| ("Default", key, name));
    let keys = default.chain([("Global", "region", "region_name")]);
    Ok(keys
        .filter_map(|(section, key, name)| Some((name.into(), file.get_from(Some(section), key)?.into())))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(values: Vec<(String, String)>) -> Result<Value, String> {
        Settings::new("it", values)
            .token_request()
            .map(|body| body["auth"].clone())
            .map_err(|fault| fault.cause)
    }

    fn from_yaml(auth: &str) -> Result<Value, String> {
        request(
            cloud_entry(
                format!("clouds: {{a: {{auth: {{{auth}}}, identity_api_version: 3}}}}").as_bytes(),
                "a",
            )
            .unwrap()
            .unwrap(),
        )
    }

    #[test]
    fn kops_file_and_clouds_yaml_give_the_same_request() {
        let ini = "[Default]\r\nuser = me # mine\r\npassword = \"007\"\r\ndomain_name=D\r\ntenant_name=p\r\n[Global]\r\nregion=r";
        let auth = from_yaml("username: me, password: 007, user_domain_name: D, project_name: p").unwrap();
        assert_eq!(request(kops_file(ini.as_bytes()).unwrap()).unwrap(), auth);
        assert_eq!(
            auth["identity"]["password"]["user"],
            json!({"name": "me", "password": "007", "domain": {"name": "D"}})
        );
        assert_eq!(auth["scope"], json!({"project": {"name": "p", "domain": {"name": "D"}}}));
    }

    #[test]
    fn an_application_credential_asks_for_no_project() {
        let auth = from_yaml("application_credential_id: i, application_credential_secret: s, project_id: p")
            .unwrap();
        assert_eq!(auth["identity"]["application_credential"], json!({"id": "i", "secret": "s"}));
        assert!(auth["scope"].is_null());
    }

    #[test]
    fn what_is_missing_is_named() {
        assert_eq!(from_yaml("user_id: u, project_id: p").unwrap_err(), "password is not set");
        assert_eq!(from_yaml("username: me").unwrap_err(), "neither domain_name nor user_domain_name is set");
    }
}
