//! A set of ranks that make collective calls together.

use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    /// No rank is in two groups of one number. The world's is 0.
    pub(crate) number: u32,
    members: Arc<[usize]>,
    rank: usize,
}

impl Group {
    pub(crate) fn world(rank: usize, size: usize) -> Self {
        Self { number: 0, members: (0..size).collect(), rank }
    }

    /// The members of this group for which `joins` holds, by their rank here. This rank must be one of them.
    pub(crate) fn part(&self, number: u32, joins: impl Fn(usize) -> bool) -> Self {
        let members = (0..self.size()).filter(|&rank| joins(rank)).map(|rank| self.members[rank]).collect();
        Self { number, members, rank: (0..self.rank).filter(|&rank| joins(rank)).count() }
    }

    /// These ranks of the world, in this order. Each of them must give the same list, and no call is needed.
    pub fn among(&self, members: &[usize]) -> Self {
        if *members == *self.members {
            return self.clone();
        }
        let rank = members.iter().position(|member| *member == self.members[self.rank]).expect("it is a member");
        // A split counts its groups from 1, far below these.
        Self { number: crate::hash_of(members) as u32 | 1 << 31, members: members.into(), rank }
    }

    /// This rank's place in the group.
    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The members' ranks in the world, in the group's order.
    pub fn members(&self) -> &[usize] {
        &self.members
    }

    /// Differs between any two groups, even the disjoint ones of one split.
    pub(crate) fn id(&self) -> u64 {
        u64::from(self.number) << 32 | self.members[0] as u64
    }
}
