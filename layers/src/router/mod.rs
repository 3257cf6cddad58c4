pub(crate) mod topic;
