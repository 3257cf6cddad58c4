use metrics::counter;

use super::names;

pub(crate) fn count_late(saga: &'static str) {
    counter!(names::SAGA_LATE, "saga" => saga).increment(1);
}
