/// Whether `key` matches a topic pattern, where `*` is one word and `#` is any number of words.
///
/// It takes time in proportion to the product of their lengths, however many `#` there are.
pub fn topic_matches(pattern: &str, key: &str) -> bool {
    let (mut pattern, mut key) = (words(pattern), words(key));
    let mut last_hash = None;
    loop {
        match pattern.next() {
            Some("#") => last_hash = Some((pattern.clone(), key.clone())),
            expected => match (expected, key.next()) {
                (None, None) => return true,
                (Some(expected), Some(word)) if expected == "*" || expected == word => {}
                _ => {
                    // Let the last `#` swallow one more word.
                    let Some((after_hash, rest)) = &mut last_hash else { return false };
                    if rest.next().is_none() {
                        return false;
                    }
                    (pattern, key) = (after_hash.clone(), rest.clone());
                }
            },
        }
    }
}

/// To RabbitMQ the empty key has no words, not one empty word.
fn words(text: &str) -> impl Iterator<Item = &str> + Clone {
    text.split('.').skip(usize::from(text.is_empty()))
}
