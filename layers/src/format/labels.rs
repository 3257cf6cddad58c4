use std::collections::HashMap;

const MOST_ROUTES: usize = 100;

/// A value for each route, such as its metrics. Routing keys often hold ids, and labels must not
/// grow without limit, so all routes after the first 100 share one, labelled `other`.
#[derive(Debug)]
pub struct ByRoute<T> {
    by_exchange: HashMap<String, HashMap<String, T>>,
    count: usize,
    other: Option<T>,
}

impl<T: Clone> ByRoute<T> {
    /// The value for a route. If there is none yet, `make` is given the two labels to use.
    pub fn get(
        &mut self,
        exchange: &str,
        routing_key: &str,
        make: impl FnOnce(&str, &str) -> T,
    ) -> T {
        if let Some(known) = self.by_exchange.get(exchange).and_then(|it| it.get(routing_key)) {
            return known.clone();
        }
        if self.count == MOST_ROUTES {
            return self.other.get_or_insert_with(|| make("other", "other")).clone();
        }
        self.count += 1;
        let value = make(exchange, routing_key);
        let by_key = self.by_exchange.entry(exchange.to_owned()).or_default();
        by_key.insert(routing_key.to_owned(), value.clone());
        value
    }
}

impl<T> Default for ByRoute<T> {
    fn default() -> Self {
        Self { by_exchange: HashMap::new(), count: 0, other: None }
    }
}
