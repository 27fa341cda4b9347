//! Finds each block's immediate dominator: the last node that every path to the block passes.
//!
//! A block with one pointer to it is dominated by the node that holds the pointer. Only the other
//! blocks and those that lead to them go through the algorithm of Lengauer and Tarjan, so a heap of
//! lists and trees needs no more memory here.

use crate::{
    graph::Graph,
    mark::{Marks, NO_PARENT},
};

/// Set in the result for a block that several roots or lost heads share. The other bits then hold
/// the node from which the block was first reached.
pub const SHARED: u32 = 1 << 31;
const NONE: u32 = u32::MAX;

/// Replaces each of `marks.parents` by the block's immediate dominator. The graph is taken apart,
/// and only its roots remain.
pub fn replace_parents(graph: &mut Graph, marks: &mut Marks) {
    let mut tree = Tree::search(graph, marks, leads_to_join(graph, marks));
    let blocks = graph.blocks();
    graph.edges = Default::default();
    graph.starts = vec![0];
    let dominators = tree.dominators();
    for (&node, dominator) in tree.nodes.iter().zip(dominators).skip(1) {
        if node < blocks {
            let parent = &mut marks.parents[node as usize];
            *parent = match dominator {
                0 if *parent == NO_PARENT => NO_PARENT,
                0 => *parent | SHARED,
                _ => tree.nodes[dominator as usize],
            };
        }
    }
}

/// For each block, whether several nodes point to it or to a block below it.
fn leads_to_join(graph: &Graph, marks: &Marks) -> Vec<bool> {
    let mut leads = vec![false; graph.blocks() as usize];
    for source in 0..graph.blocks() + graph.roots.len() as u32 {
        for edge in graph.edges(source) {
            if marks.parents[edge.target as usize] != source && marks.counts(graph, source, edge) {
                for mut node in [source, edge.target] {
                    while let Some(leads) = leads.get_mut(node as usize).filter(|leads| !**leads) {
                        *leads = true;
                        node = marks.parents[node as usize];
                    }
                }
            }
        }
    }
    leads
}

/// A depth-first spanning tree. Its vertices are numbered in the order of the search, from a
/// vertex zero that points to every root and lost head.
struct Tree {
    nodes: Vec<u32>,
    parents: Vec<u32>,
    /// The edges outside the tree.
    others: Vec<Link>,
}

#[derive(Clone, Copy)]
struct Link {
    from: u32,
    to: u32,
}

impl Tree {
    fn search(graph: &Graph, marks: &Marks, is_included: Vec<bool>) -> Self {
        let mut tree = Self { nodes: vec![NONE], parents: vec![0], others: Vec::new() };
        // A zero is an unvisited block. Pages of the vector that stay zero take no memory.
        let mut vertices = vec![0u32; is_included.len()];
        let is_head = |&block: &u32| {
            marks.parents[block as usize] == NO_PARENT && is_included[block as usize]
        };
        let tops =
            graph.root_nodes().map(|(node, _)| node).chain((0..graph.blocks()).filter(is_head));
        // How many edges of each vertex on the current path have been followed.
        let mut followed = Vec::new();
        for top in tops {
            let mut vertex = tree.add(top, 0, &mut vertices);
            followed.push(0u32);
            while let Some(done) = followed.last_mut() {
                let node = tree.nodes[vertex as usize];
                let mut child = None;
                for edge in graph.edges_after(node, *done as usize) {
                    *done += 1;
                    if is_included[edge.target as usize] && marks.counts(graph, node, edge) {
                        match vertices[edge.target as usize] {
                            0 => child = Some(edge.target),
                            to => tree.others.push(Link { from: vertex, to }),
                        }
                    }
                    if child.is_some() {
                        break;
                    }
                }
                match child {
                    Some(child) => {
                        vertex = tree.add(child, vertex, &mut vertices);
                        followed.push(0);
                    }
                    None => {
                        vertex = tree.parents[vertex as usize];
                        followed.pop();
                    }
                }
            }
        }
        tree
    }

    fn add(&mut self, node: u32, parent: u32, vertices: &mut [u32]) -> u32 {
        let vertex = self.nodes.len() as u32;
        self.nodes.push(node);
        self.parents.push(parent);
        vertices.get_mut(node as usize).into_iter().for_each(|slot| *slot = vertex);
        vertex
    }

    /// The immediate dominator of each vertex.
    fn dominators(&mut self) -> Vec<u32> {
        let count = self.nodes.len() as u32;
        self.others.sort_unstable_by_key(|link| link.to);
        let ancestors = std::mem::take(&mut self.parents);
        let mut forest = Forest { semi: ancestors.clone(), ancestors, best: (0..count).collect() };
        // Until a vertex has been handled, its entry starts the list of the vertices whose
        // semidominator it is. While a vertex is in such a list, its entry is the next in the list.
        let mut dominators = vec![NONE; count as usize];
        for vertex in (0..count).rev() {
            let mut waiting = dominators[vertex as usize];
            while waiting != NONE {
                let best = forest.best_above(waiting, vertex);
                let is_semi = forest.semi[best as usize] == vertex;
                let dominator = if is_semi { vertex } else { best };
                waiting = std::mem::replace(&mut dominators[waiting as usize], dominator);
            }
            while let Some(Link { from, .. }) = self.others.pop_if(|link| link.to == vertex) {
                let through = match from <= vertex {
                    true => from,
                    false => {
                        let best = forest.best_above(from, vertex);
                        forest.semi[best as usize]
                    }
                };
                forest.semi[vertex as usize] = forest.semi[vertex as usize].min(through);
            }
            if vertex > 0 {
                let semi = forest.semi[vertex as usize] as usize;
                dominators[vertex as usize] = std::mem::replace(&mut dominators[semi], vertex);
            }
        }
        for vertex in 1..count as usize {
            if dominators[vertex] != forest.semi[vertex] {
                dominators[vertex] = dominators[dominators[vertex] as usize];
            }
        }
        dominators
    }
}

/// The vertices that have been handled, each linked to an ancestor by a compressed path.
struct Forest {
    ancestors: Vec<u32>,
    /// The vertex with the smallest semidominator on that path.
    best: Vec<u32>,
    semi: Vec<u32>,
}

impl Forest {
    /// The best vertex from `vertex` upwards among those above `limit` in number. The links are
    /// reversed on the way up, so that a path of any length needs no stack.
    fn best_above(&mut self, mut vertex: u32, limit: u32) -> u32 {
        let mut below = NONE;
        while self.ancestors[vertex as usize] > limit {
            let above = std::mem::replace(&mut self.ancestors[vertex as usize], below);
            (below, vertex) = (vertex, above);
        }
        let (top, mut best) = (self.ancestors[vertex as usize], self.best[vertex as usize]);
        while below != NONE {
            let own = self.best[below as usize];
            best = if self.semi[own as usize] <= self.semi[best as usize] { own } else { best };
            self.best[below as usize] = best;
            below = std::mem::replace(&mut self.ancestors[below as usize], top);
        }
        best
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::{
        Block, HolderKind,
        blocks::{BlockList, Blocks},
        graph::{Edge, Edges, Field, Root, Tier},
    };

    const BLOCKS: u32 = 14;
    const ROOTS: u32 = 2;

    fn graph_of(links: &[(u32, u32)]) -> Graph {
        let fill = |edges: &mut Edges, node| {
            let own = links.iter().filter(|&&(from, to)| from == node && to != node);
            own.for_each(|&(_, target)| edges.push(Edge { target, field: Field::FAR }));
        };
        let mut graph = Graph { starts: vec![0], edges: Edges::default(), roots: Vec::new() };
        for node in 0..BLOCKS {
            fill(&mut graph.edges, node);
            graph.starts.push(graph.edges.len() as u32);
        }
        for node in BLOCKS..BLOCKS + ROOTS {
            let (name, kind, mut edges) = (String::new(), HolderKind::Variable, Edges::default());
            fill(&mut edges, node);
            graph.roots.push(Root { name, kind, tier: Tier::Variables, variable: None, edges });
        }
        graph
    }

    fn reached(links: &[(u32, u32)], from: &[u32], without: u32) -> Vec<u32> {
        let mut nodes: Vec<u32> = from.iter().copied().filter(|&node| node != without).collect();
        while let Some(&(_, to)) = links
            .iter()
            .find(|(from, to)| nodes.contains(from) && !nodes.contains(to) && *to != without)
        {
            nodes.push(to);
        }
        nodes
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn dominators_and_heads_match_their_definitions(links in vec((0..BLOCKS + ROOTS, 0..BLOCKS), 0..40)) {
            let (mut graph, mut list) = (graph_of(&links), BlockList::default());
            (1..=BLOCKS).for_each(|at| list.push(Block { address: u64::from(at) * 16, size: 8 }));
            let mut marks = Marks::from_roots(&graph);
            let heads = marks.mark_lost(&graph, &Blocks::new(list));
            replace_parents(&mut graph, &mut marks);

            let roots = [BLOCKS, BLOCKS + 1];
            let reachable = reached(&links, &roots, NONE);
            for block in 0..BLOCKS {
                prop_assert_eq!(marks.tiers[block as usize] != Tier::Lost, reachable.contains(&block));
            }
            for &block in reachable.iter().filter(|&&node| node < BLOCKS) {
                let cuts = |&node: &u32| node != block && !reached(&links, &roots, node).contains(&block);
                let expected: Vec<u32> = (0..BLOCKS + ROOTS).filter(cuts).collect();
                let above = |&node: &u32| marks.parents.get(node as usize).copied().filter(|it| it & SHARED == 0);
                let mut found: Vec<u32> = std::iter::successors(Some(block), above).skip(1).collect();
                found.sort();
                prop_assert_eq!(found, expected);
            }
            for head in &heads {
                let below = reached(&links, &[head.block], NONE);
                let mut above = (0..BLOCKS).filter(|&it| reached(&links, &[it], NONE).contains(&head.block));
                prop_assert!(above.all(|block| below.contains(&block)));
                prop_assert_eq!(heads.iter().filter(|other| below.contains(&other.block)).count(), 1);
            }
        }
    }
}
