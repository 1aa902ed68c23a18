//! A small cache that forgets what was used longest ago.

/// The most recently used comes first.
pub struct Recent<K, V>(Vec<(K, V)>);

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<K: PartialEq, V: Clone + Default> Recent<K, V> {
    /// The key's value, which is a new one if it had none.
    pub fn get(&mut self, key: K) -> V {
        let value = self.0.iter().position(|(each, _)| *each == key).map(|at| self.0.remove(at).1).unwrap_or_default();
        self.0.insert(0, (key, value.clone()));
        value
    }

    /// Takes out those beyond a count and a total size. The newest two stay, for a job has a skill and a workspace.
    pub fn trim(&mut self, most: usize, most_bytes: u64, size: impl Fn(&V) -> u64) -> Vec<(K, V)> {
        let mut bytes = 0;
        let fits = |(_, value): &&(K, V)| {
            bytes += size(value);
            bytes <= most_bytes
        };
        let kept = self.0.iter().take(most).take_while(fits).count().max(2);
        self.0.split_off(kept.min(self.0.len()))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;

    use super::*;

    #[test]
    fn the_oldest_go_by_count_or_size_but_never_the_newest_two() {
        let mut recent = Recent::<char, Rc<Cell<u64>>>::default();
        "abcdea".chars().for_each(|key| recent.get(key).update(|size| size + 10));
        let mut trim =
            |most, bytes| String::from_iter(recent.trim(most, bytes, |size| size.get()).iter().map(|it| it.0));
        assert_eq!([trim(9, 60), trim(4, 60), trim(4, 49), trim(0, 0), trim(0, 0)], ["", "b", "c", "d", ""]);
        assert_eq!(recent.get('a').get(), 20);
    }
}
