//! Untyped XML, for those responses from EC2 of which many fields are used.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};

/// An XML element: its text or its children.
#[derive(Debug, Default)]
pub(crate) struct Element {
    own_text: String,
    children: Vec<(String, Element)>,
}

impl Element {
    /// The element at a path such as `placement/tenancy`.
    pub(crate) fn at(&self, path: &str) -> Option<&Self> {
        path.split('/')
            .try_fold(self, |parent, name| Some(&parent.children.iter().find(|child| child.0 == name)?.1))
    }

    /// The text at `path`, unless it is empty.
    pub(crate) fn text(&self, path: &str) -> Option<&str> {
        Some(self.at(path)?.own_text.as_str()).filter(|text| !text.is_empty())
    }

    /// Its text, which is empty if it has children.
    pub(crate) fn own_text(&self) -> &str {
        &self.own_text
    }

    /// Its children with their names.
    pub(crate) fn children(&self) -> impl Iterator<Item = (&str, &Self)> {
        self.children.iter().map(|(name, child)| (name.as_str(), child))
    }

    /// The members of the list at `path`.
    pub(crate) fn items(&self, path: &str) -> impl Iterator<Item = &Self> {
        self.at(path).into_iter().flat_map(|list| &list.children).map(|child| &child.1)
    }

    /// The members of the list called `name`, if there is one.
    pub(crate) fn into_items(self, name: &str) -> Option<Vec<Self>> {
        let (_, list) = self.children.into_iter().find(|child| child.0 == name)?;
        Some(list.children.into_iter().map(|child| child.1).collect())
    }

    pub(crate) fn tags(&self) -> impl Iterator<Item = (&str, &str)> {
        self.items("tagSet").filter_map(|tag| Some((tag.text("key")?, tag.text("value").unwrap_or_default())))
    }
}

impl<'de> Deserialize<'de> for Element {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Element {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an element")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "$text" {
                self.own_text = map.next_value::<String>()?.trim().to_owned();
            } else if name.starts_with('@') {
                map.next_value::<String>()?;
            } else {
                self.children.push((name, map.next_value()?));
            }
        }
        self.children.shrink_to_fit();
        Ok(self)
    }
}
