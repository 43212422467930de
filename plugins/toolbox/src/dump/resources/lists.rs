//! Writes one resource's objects as they arrive, into one List file for each namespace.

use std::{
    collections::{BTreeSet, HashSet},
    hash::BuildHasher,
};

use kops_model::Fault;
use serde_json::{Value, json};

use super::{cluster_info, discovery::Resource};
use crate::{
    bundle::{Bundle, BundlePath, Status, UNFINISHED, Writer},
    flags::Syntax,
    json::text,
};

/// The List files of one resource. One is open at a time. Each is a valid List once it is closed, and a
/// drop closes it too. Until the listing has ended, the index calls each file truncated.
pub(super) struct Lists<'a> {
    bundle: &'a Bundle,
    resource: &'a Resource,
    syntax: Syntax,
    /// Hashes of the objects that have been added. A page that is retried, or a list that starts over, repeats objects.
    seen: HashSet<[u64; 2]>,
    files: BTreeSet<BundlePath>,
    open: Option<(BundlePath, Writer<'a>)>,
}

impl<'a> Lists<'a> {
    pub(super) fn start(bundle: &'a Bundle, resource: &'a Resource, syntax: Syntax) -> Self {
        let lists =
            Self { bundle, resource, syntax, seen: HashSet::new(), files: BTreeSet::new(), open: None };
        bundle.mark_unfinished(&lists.name(""));
        lists
    }

    /// With no namespace, this also stands for the whole resource in the index.
    fn name(&self, namespace: &str) -> BundlePath {
        let folder = if namespace.is_empty() { cluster_info() } else { cluster_info().join(namespace) };
        folder.join(&format!("{}.{}", self.resource.qualified, self.syntax.extension()))
    }

    /// Records `item`, and returns whether it was seen for the first time.
    pub(super) fn is_new(&mut self, item: &Value) -> bool {
        let name = match text(item, "/metadata/name") {
            "" => item.to_string(),
            name => format!("{}/{name}", text(item, "/metadata/namespace")),
        };
        let hashes = [0, 1].map(|salt| self.seen.hasher().hash_one((salt, &name)));
        self.seen.insert(hashes)
    }

    pub(super) fn add(&mut self, mut item: Value) {
        let name = self.name(if self.resource.namespaced { text(&item, "/metadata/namespace") } else { "" });
        let Some(fields) = item.as_object_mut() else { return };
        // The items of a built-in list have no kind, and redaction recognises a Secret by its kind.
        fields.insert("kind".into(), self.resource.kind.as_str().into());
        fields.insert("apiVersion".into(), self.resource.api_version.as_str().into());
        if let Some(Value::Object(metadata)) = fields.get_mut("metadata") {
            metadata.remove("managedFields");
        }
        self.bundle.redactor.object(&mut item);

        let is_first = self.files.insert(name.clone());
        if self.open.as_ref().is_none_or(|(open, _)| *open != name) {
            self.close();
            if is_first {
                self.open = Some((name.clone(), self.bundle.create_document(&name)));
            } else if self.bundle.status(&name) != Some(Status::Failed) {
                self.open = Some((name.clone(), self.bundle.reopen_document(&name, self.tail().len() as u8)));
            }
        }
        let (version, kind) = (json!(self.resource.api_version), json!(self.list_kind()));
        let (prefix, body) = match (self.syntax, is_first) {
            (Syntax::Yaml, true) => {
                let head = self.syntax.render(&json!({"apiVersion": version, "kind": kind}));
                (head + "items:\n", self.syntax.render(&Value::Array(vec![item])))
            }
            (Syntax::Yaml, false) => (String::new(), self.syntax.render(&Value::Array(vec![item]))),
            (Syntax::Json, _) => {
                let head = format!("{{\n  \"apiVersion\": {version},\n  \"kind\": {kind},\n  \"items\": [");
                (if is_first { head } else { ",".into() }, format!("\n{item:#}").replace('\n', "\n    "))
            }
        };
        if let Some((_, writer)) = &mut self.open {
            writer.write(prefix.as_bytes());
            writer.write(without_document_end(&body).as_bytes());
        }
    }

    fn list_kind(&self) -> String {
        format!("{}List", self.resource.kind)
    }

    /// What closes a List. It is overwritten if the file is reopened.
    fn tail(&self) -> &'static str {
        if self.syntax == Syntax::Json { "\n  ]\n}\n" } else { "" }
    }

    fn close(&mut self) {
        if let Some((_, mut writer)) = self.open.take() {
            writer.write(self.tail().as_bytes());
            writer.finish_as(Status::Truncated, Some(&UNFINISHED));
        }
    }

    /// Records an outcome for each file, except for those that could not be written.
    fn record_outcome(&mut self, status: Status, error: Option<&dyn std::fmt::Display>) {
        self.close();
        for name in self.files.iter().filter(|name| self.bundle.status(name) != Some(Status::Failed)) {
            self.bundle.record(name, status, error);
        }
    }

    /// Ends a complete listing. Each of `namespaces` that had no object gets an empty List.
    pub(super) fn finish(mut self, namespaces: &[String]) {
        self.record_outcome(Status::Ok, None);
        if self.resource.namespaced && !self.files.contains(&self.name("")) {
            self.bundle.remove_from_index(&self.name(""));
        }
        let empty = json!({"apiVersion": self.resource.api_version, "kind": self.list_kind(), "items": []});
        let empty = self.syntax.render(&empty);
        for name in namespaces.iter().map(|it| self.name(it)).filter(|name| !self.files.contains(name)) {
            let mut writer = self.bundle.create_document(&name);
            writer.write(empty.as_bytes());
            writer.finish();
        }
    }

    /// Ends a listing that failed, keeping what came before.
    pub(super) fn fail(mut self, fault: &Fault) {
        self.record_outcome(Status::Truncated, Some(&"the listing broke off"));
        self.bundle.fail(&self.name(""), fault);
    }
}

/// The YAML emitter ends the document with `...` after a last string that ends in blank lines. More items
/// may follow in the file, so that marker must go.
fn without_document_end(yaml: &str) -> &str {
    if yaml.ends_with("\n...\n") { &yaml[..yaml.len() - "...\n".len()] } else { yaml }
}

impl Drop for Lists<'_> {
    fn drop(&mut self) {
        self.close();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::redact::Redactor;

    #[test]
    fn objects_in_any_order_and_repeated_land_once_in_valid_lists_even_when_cut_short() {
        let resource = Resource {
            qualified: "notes".into(),
            kind: "Note".into(),
            namespaced: true,
            ..Resource::default()
        };
        for (syntax, whole) in
            [Syntax::Yaml, Syntax::Json].into_iter().flat_map(|it| [(it, true), (it, false)])
        {
            let root = tempfile::tempdir().unwrap();
            let bundle = Bundle::open(Some(root.path()), "a.io", Redactor::new(Vec::new())).unwrap();
            let mut lists = Lists::start(&bundle, &resource, syntax);
            for (namespace, name) in [("a", "1"), ("b", "1"), ("a", "1"), ("a", "2"), ("b", "2"), ("b", "2")]
            {
                let item = json!({"metadata": {"namespace": namespace, "name": name}, "text": "x\n...\n\n"});
                if lists.is_new(&item) {
                    lists.add(item);
                }
            }
            if whole {
                lists.finish(&["a".into()])
            } else {
                drop(lists)
            }
            for namespace in ["a", "b"] {
                let path = format!("cluster-info/{namespace}/notes.{}", syntax.extension());
                let list: Value =
                    kops_model::yaml::parse(&std::fs::read(root.path().join(path)).unwrap()).unwrap();
                let items = crate::json::elements(&list["items"]);
                let found: Vec<_> = items.map(|it| (text(it, "/metadata/name"), text(it, "/text"))).collect();
                assert_eq!(found, [("1", "x\n...\n\n"), ("2", "x\n...\n\n")]);
            }
            assert_eq!(bundle.incomplete_items().len(), if whole { 0 } else { 3 });
        }
    }
}
