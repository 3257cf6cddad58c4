//! The manual. Its links between pages work in the repository's `docs` folder.

#[doc = include_str!("../docs/tutorial.md")]
pub mod tutorial {}

#[cfg(any(not(doctest), feature = "governor"))]
#[doc = include_str!("../docs/recipes.md")]
pub mod recipes {}

#[doc = include_str!("../docs/workers.md")]
pub mod workers {}

#[doc = include_str!("../docs/glossary.md")]
pub mod glossary {}

#[doc = include_str!("../docs/lifecycle.md")]
pub mod lifecycle {}

#[doc = include_str!("../docs/connecting.md")]
pub mod connecting {}

#[doc = include_str!("../docs/credentials.md")]
pub mod credentials {}

#[doc = include_str!("../docs/secrets.md")]
pub mod secrets {}

#[doc = include_str!("../docs/console.md")]
pub mod console {}

#[doc = include_str!("../docs/control.md")]
pub mod control {}

#[doc = include_str!("../docs/retries.md")]
pub mod retries {}

#[doc = include_str!("../docs/order.md")]
pub mod order {}

#[doc = include_str!("../docs/sagas.md")]
pub mod sagas {}

#[doc = include_str!("../docs/topology.md")]
pub mod topology {}

#[doc = include_str!("../docs/layers.md")]
pub mod layers {}

#[doc = include_str!("../docs/writing-a-layer.md")]
pub mod writing_a_layer {}

#[doc = include_str!("../docs/publishing.md")]
pub mod publishing {}

#[doc = include_str!("../docs/pipelines.md")]
pub mod pipelines {}

#[doc = include_str!("../docs/replies.md")]
pub mod replies {}

#[doc = include_str!("../docs/delays.md")]
pub mod delays {}

#[doc = include_str!("../docs/other-producers.md")]
pub mod other_producers {}

#[cfg(any(not(doctest), feature = "compression"))]
#[doc = include_str!("../docs/celery.md")]
pub mod celery {}

#[cfg(all(feature = "compression", feature = "encryption"))]
#[doc = include_str!("../docs/bodies.md")]
pub mod bodies {}

#[doc = include_str!("../docs/streams.md")]
pub mod streams {}

#[cfg(any(not(doctest), feature = "simulation"))]
#[doc = include_str!("../docs/testing.md")]
pub mod testing {}

#[cfg(feature = "simulation")]
#[doc = include_str!("../docs/simulation.md")]
pub mod simulation {}

#[doc = include_str!("../docs/operations.md")]
pub mod operations {}

#[doc = include_str!("../docs/metrics.md")]
pub mod metrics {}

#[doc = include_str!("../docs/settings.md")]
pub mod settings {}

#[doc = include_str!("../docs/replay.md")]
pub mod replay {}

#[doc = include_str!("../docs/other-dead-letters.md")]
pub mod other_dead_letters {}

#[doc = include_str!("../docs/brokers.md")]
pub mod brokers {}

#[doc = include_str!("../docs/doctor.md")]
pub mod doctor {}

#[doc = include_str!("../docs/permissions.md")]
pub mod permissions {}

#[doc = include_str!("../docs/guarantees.md")]
pub mod guarantees {}

#[doc = include_str!("../docs/evidence.md")]
pub mod evidence {}

#[doc = include_str!("../docs/performance.md")]
pub mod performance {}

#[doc = include_str!("../docs/architecture.md")]
pub mod architecture {}

#[doc = include_str!("../docs/coming-from.md")]
pub mod coming_from {}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
