//! Cycles in a dependency graph.

/// One cycle, in the order of its edges, if there is any. `edges[n]` lists the nodes that `n` points at.
///
/// It keeps its own stack, since a chain can be thousands of nodes long.
pub fn cycle(edges: &[Vec<usize>]) -> Option<Vec<usize>> {
    let mut unvisited: Vec<_> = edges.iter().map(|targets| targets.iter()).collect();
    let mut on_path = vec![false; edges.len()];
    for root in 0..edges.len() {
        let mut path = vec![root];
        while let Some(&node) = path.last() {
            on_path[node] = true;
            match unvisited[node].next() {
                Some(&next) if on_path[next] => return Some(path.into_iter().skip_while(|&n| n != next).collect()),
                Some(&next) => path.push(next),
                None => {
                    on_path[node] = false;
                    path.pop();
                }
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cycle_is_reported_without_the_path_that_leads_to_it() {
        assert_eq!(cycle(&[vec![1], vec![2], vec![3], vec![1]]), Some(vec![1, 2, 3]));
        assert_eq!(cycle(&[vec![], vec![1]]), Some(vec![1]));
    }

    #[test]
    fn diamonds_and_long_chains_have_no_cycle() {
        assert_eq!(cycle(&[vec![1, 2], vec![3], vec![3], vec![]]), None);
        let chain: Vec<_> = (1..100_000).map(|next| vec![next]).chain([vec![]]).collect();
        assert_eq!(cycle(&chain), None);
    }
}
