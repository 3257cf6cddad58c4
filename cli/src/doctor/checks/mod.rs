//! Turns facts into findings. `docs/doctor.md` lists each id.

mod deliveries;
mod retention;
mod rungs;

use tower_rabbitmq::inspect::{BrokerVersion, Declaration};

use super::{
    Severity::{Advice, Loss, Stall},
    facts::{Facts, Kind, Permission},
    remedy::Draft,
};

/// The oldest version that is tested.
const OLDEST_SUPPORTED: (u32, u32) = (3, 13);

pub(super) fn all(facts: &Facts) -> Vec<Draft> {
    let mut drafts = Vec::new();
    drafts.extend(version(facts.version, facts.side.source()));
    drafts.extend(permissions(facts));
    drafts.extend(missing_queues(facts));
    drafts.extend(deliveries::all(facts));
    drafts.extend(facts.queues.iter().flat_map(|queue| retention::all(facts, queue)));
    drafts.extend(rungs::all(facts));
    drafts.extend(unreplicated(facts));
    drafts
}

fn version(version: BrokerVersion, queue: &str) -> Option<Draft> {
    let (major, minor) = OLDEST_SUPPORTED;
    version.is_before(major, minor).then(|| {
        Draft::new("unsupported-version", Loss, queue)
            .problem(format!(
                "The broker is {version}, on which nothing shows that messages are kept."
            ))
            .remedy(format!("Upgrade to RabbitMQ {major}.{minor} or later."))
    })
}

fn permissions(facts: &Facts) -> Vec<Draft> {
    let access = &facts.access;
    let lacks = |permissions: &[Permission]| {
        let describe = |it: &Permission| {
            format!("{} on {:?}", format!("{:?}", it.access).to_lowercase(), it.resource)
        };
        let permissions: Vec<_> = permissions.iter().map(describe).collect();
        format!("The login {:?} lacks {}.", access.username, permissions.join(", "))
    };
    let mut drafts = Vec::new();
    if !access.to_consume.is_empty() {
        let draft = Draft::new("permission-missing", Stall, facts.side.source())
            .problem(format!(
                "{} A consumer must read its queue, and must write to amq.default to retry, dead-letter or park a message.",
                lacks(&access.to_consume)
            ))
            .remedy("Grant what it lacks.");
        drafts.push(draft.grant(&access.to_consume));
    }
    if !access.to_declare.is_empty() {
        let draft = Draft::new("cannot-declare", Stall, facts.side.source())
            .problem(format!(
                "{} A consumer that declares its side queues does not start.",
                lacks(&access.to_declare)
            ))
            .remedy("Grant what it lacks. Or give the workers `declare(false)`, and this command ACEMQ_CONSUMER__DECLARE=false.");
        drafts.push(draft.grant(&access.to_declare));
    }
    drafts
}

fn missing_queues(facts: &Facts) -> impl Iterator<Item = Draft> {
    facts.expected.iter().filter_map(|step| {
        let Declaration::Queue(queue) = step else { return None };
        let name = facts.missing.get(&queue.name)?;
        let draft = if facts.side.is_rung(name) {
            Draft::new("rung-missing", Advice, name)
                .problem("It does not exist. Unless a consumer may declare it, each retry that needs it waits in the consumer, and holds a prefetch slot.")
                .declare([step.clone()])
                .declare(facts.side.declare_return_binding())
        } else {
            Draft::new("side-queue-missing", Stall, name)
                .problem("It does not exist. Unless a consumer may declare it, the messages that belong there cannot leave the source queue.")
                .declare(set_aside_queue(facts, name))
        };
        Some(draft.remedy("Declare it."))
    })
}

/// What makes the dead-letter or parked queue `name`, if it is missing, and binds it.
fn set_aside_queue(facts: &Facts, name: &str) -> Vec<Declaration> {
    // Workers that reject declare none, yet the broker needs one to put their dead letters in.
    let mut steps = facts.side.declare_set_aside();
    let may_be_missing = facts.missing.contains(name)
        || (facts.has_management() || facts.side.rejects()) && facts.queue(name).is_none();
    steps.retain(|step| match step {
        Declaration::Exchange { .. } => true,
        Declaration::Queue(queue) => queue.name == name && may_be_missing,
        Declaration::Binding { queue, .. } => queue == name,
    });
    steps
}

fn unreplicated(facts: &Facts) -> Option<Draft> {
    let classic = facts.queues.iter().filter(|queue| queue.kind == Kind::Classic);
    let names: Vec<_> = classic.map(|queue| &queue.name).collect();
    (!names.is_empty()).then(|| {
        Draft::new("unreplicated", Advice, facts.side.source())
            .problem(format!(
                "These queues are classic: {names:?}. Each is unavailable while its node is down, and lost with that node's disk."
            ))
            .remedy("Unless they are shared with AceMQ, declare them with `replicated_work_queue`.")
            .replace_queue()
    })
}

#[cfg(test)]
mod tests {
    use super::{BrokerVersion, version};

    #[test]
    fn only_versions_before_3_13_are_unsupported() {
        for ((major, minor), is_supported) in
            [((3, 9), false), ((3, 12), false), ((3, 13), true), ((4, 0), true)]
        {
            assert_eq!(version(BrokerVersion::new(major, minor), "q").is_none(), is_supported);
        }
    }
}
