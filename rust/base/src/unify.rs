//! The one unifier: union-find over first- and higher-order domains, with rollback.
//!
//! A first-order domain holds a value, and a [`Lattice`] says how two values merge. A higher-order
//! domain holds a signature: parameter domains, then a result domain. Union by rank and path
//! halving (Tarjan and van Leeuwen, 1984) make each step nearly constant. An operation that fails
//! is undone from a trail, in time proportional to what it touched. Nothing here recurses.

use rustc_hash::FxHashSet;

use crate::tables::{Lists, Table, id};

id!(Domain);

pub trait Lattice {
    type Value: Copy + PartialEq;

    /// The value that satisfies both, if there is one.
    fn merge(&mut self, a: Self::Value, b: Self::Value) -> Option<Self::Value>;
}

#[derive(Clone, Copy, PartialEq)]
enum Content<V> {
    Value(V),
    Signature(u32),
}

/// Why two domains could not be unified.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// These two first-order domains, or parts of domains, hold values that do not merge.
    Clash(Domain, Domain),
    /// One is a function and the other is not, or they take different numbers of parameters.
    Shape,
}

pub type Outcome = Result<(), Failure>;

enum Undo<V> {
    Parent(Domain, Domain),
    Root(Domain, u8, Content<V>),
}

pub struct Unifier<L: Lattice> {
    pub lattice: L,
    parent: Table<Domain, Domain>,
    rank: Table<Domain, u8>,
    content: Table<Domain, Content<L::Value>>,
    signatures: Lists<u32, Domain>,
    trail: Vec<Undo<L::Value>>,
    open_attempts: u32,
    /// The first-order pairs made equal so far, if the caller wants to explain clashes.
    equalities: Option<Vec<(Domain, Domain)>>,
}

impl<L: Lattice> Unifier<L> {
    /// Starts with `count` first-order domains, numbered from 0, that hold `value`.
    pub fn new(lattice: L, count: usize, value: L::Value) -> Self {
        Self {
            lattice,
            parent: Domain::range(count).collect(),
            rank: Table::filled(count, 0),
            content: Table::filled(count, Content::Value(value)),
            signatures: Lists::default(),
            trail: Vec::new(),
            open_attempts: 0,
            equalities: None,
        }
    }

    pub fn recording(self) -> Self {
        Self { equalities: Some(Vec::new()), ..self }
    }

    pub fn equalities(&self) -> &[(Domain, Domain)] {
        self.equalities.as_deref().unwrap_or_default()
    }

    pub fn count(&self) -> usize {
        self.parent.len()
    }

    fn push(&mut self, content: Content<L::Value>) -> Domain {
        let domain = Domain::new(self.count());
        self.parent.push(domain);
        self.rank.push(0);
        self.content.push(content);
        domain
    }

    pub fn first_order(&mut self, value: L::Value) -> Domain {
        self.push(Content::Value(value))
    }

    /// `parts` holds the parameters and then the result.
    pub fn higher_order(&mut self, parts: impl IntoIterator<Item = Domain>) -> Domain {
        self.signatures.push(parts);
        self.push(Content::Signature(self.signatures.len() as u32 - 1))
    }

    fn set_parent(&mut self, domain: Domain, parent: Domain) {
        let old = std::mem::replace(&mut self.parent[domain], parent);
        if self.open_attempts > 0 {
            self.trail.push(Undo::Parent(domain, old));
        }
    }

    fn set_root(&mut self, root: Domain, rank: u8, content: Content<L::Value>) {
        if self.open_attempts > 0 {
            self.trail.push(Undo::Root(root, self.rank[root], self.content[root]));
        }
        (self.rank[root], self.content[root]) = (rank, content);
    }

    /// The representative of the domain's class.
    pub fn find(&mut self, mut domain: Domain) -> Domain {
        loop {
            let parent = self.parent[domain];
            let grandparent = self.parent[parent];
            if parent == grandparent {
                return parent;
            }
            self.set_parent(domain, grandparent);
            domain = grandparent;
        }
    }

    /// Brings the way to the domain's representative into the cache, without a branch.
    pub fn warm(&self, domain: Domain) {
        let above = self.parent[self.parent[domain]];
        std::hint::black_box((self.rank[above], self.content[above]));
    }

    /// The value of a first-order domain.
    pub fn value(&mut self, domain: Domain) -> Option<L::Value> {
        let root = self.find(domain);
        if let Content::Value(value) = self.content[root] { Some(value) } else { None }
    }

    /// Replaces the value of a first-order domain's class.
    pub fn assign(&mut self, domain: Domain, value: L::Value) {
        let root = self.find(domain);
        self.set_root(root, self.rank[root], Content::Value(value));
    }

    /// A higher-order domain's parameters and result; nothing for a first-order one.
    pub fn parts(&mut self, domain: Domain) -> &[Domain] {
        let root = self.find(domain);
        match self.content[root] {
            Content::Value(_) => &[],
            Content::Signature(index) => &self.signatures[index as usize],
        }
    }

    /// The first-order domains within `domain`, left to right, visiting a shared part once.
    fn leaves(&mut self, domain: Domain) -> Vec<Domain> {
        let (mut leaves, mut pending, mut seen) = (Vec::new(), vec![domain], FxHashSet::default());
        while let Some(domain) = pending.pop() {
            if self.parts(domain).is_empty() {
                leaves.push(domain);
            } else if seen.insert(self.find(domain)) {
                pending.extend(self.parts(domain).iter().rev());
            }
        }
        leaves
    }

    /// Runs `action`, and undoes its unifications if it fails. Domains that it made remain.
    pub fn attempt<T, E>(
        &mut self,
        action: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let (mark, equalities) = (self.trail.len(), self.equalities().len());
        self.open_attempts += 1;
        let outcome = action(self);
        self.open_attempts -= 1;
        if outcome.is_err() {
            for undo in self.trail.drain(mark..).rev() {
                match undo {
                    Undo::Parent(domain, parent) => self.parent[domain] = parent,
                    Undo::Root(root, rank, content) => {
                        (self.rank[root], self.content[root]) = (rank, content);
                    }
                }
            }
            self.equalities.iter_mut().for_each(|log| log.truncate(equalities));
        } else if self.open_attempts == 0 {
            self.trail.clear();
        }
        outcome
    }

    /// Merges the two classes, position by position. On failure nothing has changed.
    pub fn unify(&mut self, a: Domain, b: Domain) -> Outcome {
        match self.union(a, b) {
            Ok(None) => Ok(()),
            Err(failure) => Err(failure),
            Ok(Some(_)) => self.attempt(|this| this.unify_in_place(a, b)),
        }
    }

    /// As [`Self::unify`], but a failure keeps what was merged before it, to be explained.
    pub fn unify_in_place(&mut self, a: Domain, b: Domain) -> Outcome {
        let mut pending = vec![(a, b, false)];
        let mut clash = Ok(());
        while let Some((a, b, parts_are_done)) = pending.pop() {
            if parts_are_done {
                // Linking after the parts keeps a domain from ever containing itself.
                let (a, b) = (self.find(a), self.find(b));
                if a != b {
                    self.link(a, b, self.content[a]);
                }
                continue;
            }
            match self.union(a, b) {
                Ok(None) => {}
                Ok(Some((x, y))) => {
                    pending.push((a, b, true));
                    let parts = self.signatures[x].iter().zip(&self.signatures[y]);
                    pending.extend(parts.rev().map(|(&a, &b)| (a, b, false)));
                }
                Err(Failure::Shape) => return Err(Failure::Shape),
                // Carry on, because a difference in shape is the more basic fault.
                Err(failure) => clash = clash.and(Err(failure)),
            }
        }
        clash
    }

    /// Merges two first-order classes, or returns the two signatures that remain to be unified.
    #[inline]
    fn union(&mut self, a: Domain, b: Domain) -> Result<Option<(usize, usize)>, Failure> {
        let (root_a, root_b) = (self.find(a), self.find(b));
        if root_a == root_b {
            return Ok(None);
        }
        match (self.content[root_a], self.content[root_b]) {
            (Content::Value(x), Content::Value(y)) => {
                let merged = if x == y { Some(x) } else { self.lattice.merge(x, y) };
                self.link(root_a, root_b, Content::Value(merged.ok_or(Failure::Clash(a, b))?));
                self.equalities.iter_mut().for_each(|log| log.push((a, b)));
                Ok(None)
            }
            (Content::Signature(x), Content::Signature(y))
                if self.signatures[x as usize].len() == self.signatures[y as usize].len() =>
            {
                Ok(Some((x as usize, y as usize)))
            }
            _ => Err(Failure::Shape),
        }
    }

    fn link(&mut self, a: Domain, b: Domain, content: Content<L::Value>) {
        let (root, child) = if self.rank[a] >= self.rank[b] { (a, b) } else { (b, a) };
        self.set_root(root, self.rank[root].max(self.rank[child] + 1), content);
        self.set_parent(child, root);
    }

    /// Unifies the first-order `value` with every leaf of `domain`, all or nothing.
    pub fn collapse(&mut self, value: Domain, domain: Domain) -> Outcome {
        self.attempt(|this| this.collapse_in_place(value, domain))
    }

    pub fn collapse_in_place(&mut self, value: Domain, domain: Domain) -> Outcome {
        if self.parts(domain).is_empty() {
            return self.unify(value, domain);
        }
        self.leaves(domain).into_iter().try_for_each(|leaf| self.unify(value, leaf))
    }
}

/// The shortest chain of `equalities` from `start` to each domain that it reaches.
pub struct Chains {
    /// Every domain reached, nearest first.
    pub reached: Vec<Domain>,
    /// The equality that reached each domain, and the domain on its other side.
    via: Table<Domain, Option<(usize, Domain)>>,
}

impl Chains {
    pub fn search(count: usize, equalities: &[(Domain, Domain)], start: Domain) -> Self {
        let ends =
            equalities.iter().enumerate().flat_map(|(i, &(a, b))| [(a, (i, b)), (b, (i, a))]);
        let neighbours = Lists::group(count, ends);
        let (mut reached, mut via) = (vec![start], Table::filled(count, None));
        let mut next = 0;
        while let Some(&domain) = reached.get(next) {
            next += 1;
            for &(equality, other) in &neighbours[domain] {
                if other != start && via[other].is_none() {
                    via[other] = Some((equality, domain));
                    reached.push(other);
                }
            }
        }
        Self { reached, via }
    }

    pub fn reaches(&self, domain: Domain) -> bool {
        self.via[domain].is_some() || self.reached[0] == domain
    }

    /// The indices of the equalities that lead from the start to `end`.
    pub fn to(&self, end: Domain) -> Vec<usize> {
        let back = std::iter::successors(self.via[end], |&(_, domain)| self.via[domain]);
        let mut chain: Vec<_> = back.map(|(equality, _)| equality).collect();
        chain.reverse();
        chain
    }
}

/// The steps of a chain as an indented list, with the middle of a long one left out.
pub fn format_chain(chain: &[usize], describe: impl Fn(usize) -> String) -> String {
    const ENDS: usize = 6;
    let line = |&step: &usize| format!("\n  {}", describe(step));
    if chain.len() <= 2 * ENDS + 1 {
        return chain.iter().map(line).collect();
    }
    let skipped = format!("\n  ... {} more steps ...", chain.len() - 2 * ENDS);
    let (head, tail) = (&chain[..ENDS], &chain[chain.len() - ENDS..]);
    head.iter().map(line).chain([skipped]).chain(tail.iter().map(line)).collect()
}
