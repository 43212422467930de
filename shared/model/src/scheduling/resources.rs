//! Amounts of CPU, memory and whatever else a pod can request.

use std::collections::BTreeMap;

/// Amounts by resource name, in thousandths of the resource's unit. An absent resource is zero.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Resources(Vec<(String, i64)>);

impl Resources {
    /// Reads a list such as `resources.requests`. What is no quantity is left out.
    pub fn parse(quantities: &BTreeMap<String, String>) -> Self {
        let parsed = quantities.iter().filter_map(|(name, text)| Some((name.clone(), parse_quantity(text)?)));
        Self(parsed.collect())
    }

    /// The amount of one resource.
    pub fn get(&self, name: &str) -> i64 {
        self.0.iter().find(|(known, _)| known == name).map_or(0, |(_, amount)| *amount)
    }

    /// Sets the amount of one resource.
    pub fn set(&mut self, name: &str, amount: i64) {
        // Sorted names make equal amounts equal values.
        match self.0.binary_search_by(|(known, _)| known.as_str().cmp(name)) {
            Ok(at) => self.0[at].1 = amount,
            Err(at) => self.0.insert(at, (name.to_owned(), amount)),
        }
    }

    /// Each resource with its amount.
    pub fn iter(&self) -> impl Iterator<Item = (&str, i64)> {
        self.0.iter().map(|(name, amount)| (name.as_str(), *amount))
    }

    /// Adds `other`.
    pub fn add(&mut self, other: &Self) {
        self.combine(other, i64::saturating_add);
    }

    /// Takes `other` away. An amount may become negative.
    pub fn subtract(&mut self, other: &Self) {
        self.combine(other, i64::saturating_sub);
    }

    /// Raises each amount to that of `other`, where that is larger.
    pub fn raise_to(&mut self, other: &Self) {
        self.combine(other, i64::max);
    }

    /// The first resource of which `requests` asks for more than there is here.
    pub fn lacks<'a>(&self, requests: &'a Self) -> Option<&'a str> {
        requests.iter().find(|(name, amount)| *amount > 0 && *amount > self.get(name)).map(|(name, _)| name)
    }

    fn combine(&mut self, other: &Self, with: fn(i64, i64) -> i64) {
        for (name, amount) in other.iter() {
            self.set(name, with(self.get(name), amount));
        }
    }
}

/// A Kubernetes quantity such as `250m`, `1.5Gi` or `1e3`, in thousandths and rounded up.
pub fn parse_quantity(text: &str) -> Option<i64> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = [whole, fraction].concat().parse().ok()?;
    let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix).map(|at| at as i32);
    let (of_two, of_ten) = if let Some(at) = position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        (10 * (at + 1), 0)
    } else if let Some(at) = position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
        (0, 3 * (at - 3))
    } else {
        (0, i32::from(suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?))
    };
    let exponent = of_ten + 3 - i32::try_from(fraction.len()).ok()?;
    let (value, scale) = (digits.saturating_mul(1 << of_two), 10u128.saturating_pow(exponent.unsigned_abs()));
    let thousandths = if exponent < 0 { value.div_ceil(scale) } else { value.saturating_mul(scale) };
    Some(i64::try_from(thousandths).unwrap_or(i64::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_in_every_notation() {
        for (text, thousandths) in [
            ("2", 2000),
            ("250m", 250),
            ("0.1", 100),
            ("100u", 1),
            ("1.5Ki", 1_536_000),
            ("1Gi", 1000 << 30),
            ("129M", 129_000_000_000),
            ("129e6", 129_000_000_000),
            ("1E-3", 1),
            ("7Ei", i64::MAX),
        ] {
            assert_eq!(parse_quantity(text), Some(thousandths), "{text}");
        }
        assert_eq!(["", "Mi", "1Xi", "1.2.3", "-1"].map(parse_quantity), [None; 5]);
    }

    #[test]
    fn a_resource_that_a_node_does_not_list_is_lacking_unless_none_is_asked_for() {
        let of = |name: &str, amount: &str| Resources::parse(&[(name.into(), amount.into())].into());
        assert_eq!(of("cpu", "1").lacks(&of("cpu", "1000m")), None);
        assert_eq!(of("cpu", "1").lacks(&of("cpu", "1001m")), Some("cpu"));
        assert_eq!(of("cpu", "1").lacks(&of("gpu", "1")), Some("gpu"));
        let mut overbooked = of("cpu", "1");
        overbooked.subtract(&of("cpu", "2"));
        assert_eq!(overbooked.lacks(&of("cpu", "0")), None);
    }
}
