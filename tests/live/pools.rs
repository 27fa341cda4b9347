//! Custom pools as a layer of their own, and the blocks that exited threads strand in them.

use serde_json::Value;

use crate::harness::*;

const POOL: &str = "--pool pool_get:pool_put";

fn pool(traced: &Traced, index: usize) -> &Value {
    &traced.process()["pools"][index]
}

#[test]
pub fn unflushed_caches_are_stranded_exactly_whatever_the_sampling() {
    for sample in ["all", "auto", "1G"] {
        let traced = run(&format!("{POOL} --sample {sample}"), "pools rounds 0")
            .assert_finding("stranded", "finish_requests");
        assert_eq!(amount(&traced.process()["stranded"]), (60_000, 60_000 * 256));
        assert_eq!(
            traced.view("stranded").of("release_and_exit;finish_requests"),
            (60_000, 60_000 * 256)
        );
        let releasers = traced.threads("releaser");
        assert!(
            releasers.len() == 30
                && releasers.iter().all(|it| amount(&it["stranded"]).blocks == 2000)
        );
        assert_eq!(traced.view("live").of("pool_refill").blocks, 60_000);
    }
}

#[test]
fn without_the_pool_they_are_growth_from_its_refill() {
    let traced = run("", "pools rounds 0").assert_finding("heap-growth", "pool_refill");
    assert!(traced.process()["verdict"]["next"].as_str().unwrap().contains("--pool"));
}

#[test]
fn cache_that_is_flushed_or_shared_is_no_growth() {
    for (policy, left) in [(1, 0), (2, 2000)] {
        let traced = run(POOL, &format!("pools rounds {policy}")).assert_verdict("no-growth");
        assert_eq!(amount(&traced.process()["stranded"]).blocks, left);
    }
}

#[test]
pub fn pool_has_threads_and_pairs_of_its_own() {
    let traced = run(POOL, "pools handover 50000").assert_verdict("no-growth");
    let (pairs, [taker, giver]) =
        (&pool(&traced, 0)["cross_thread"], ["taker", "giver"].map(|it| &traced.thread(it)["id"]));
    assert_eq!(
        (pairs.as_array().unwrap().len(), &pairs[0]["from"], &pairs[0]["to"]),
        (1, taker, giver)
    );
    assert_eq!(amount(&pairs[0]), (50_000, 50_000 * 256));
    assert!(amount(&traced.process()["allocated"]).blocks < 300);
    assert_eq!(traced.view("allocated --layer pool_get").of("take"), (50_000, 50_000 * 256));

    let traced = run(POOL, "pools own_blocks 100").assert_verdict("no-growth");
    assert_eq!(
        [amount(&pool(&traced, 0)["freed"]).blocks, amount(&pool(&traced, 0)["stranded"]).blocks],
        [51_200, 512]
    );
    assert_eq!(pool(&traced, 0)["cross_thread"], serde_json::json!([]));
}

#[test]
fn thread_that_only_releases_and_lives_on_is_growth_too() {
    let traced = run(POOL, "pools hoarder 40000").assert_finding("heap-growth", "give");
    assert!(traced.process()["verdict"]["summary"].as_str().unwrap().contains("giver"));
}

#[test]
fn tail_calls_out_parameters_and_markers_are_followed() {
    let pools = "--pool pools!jump_get:pool_put --pool out_get,size=arg1,out=arg2:pool_put --pool usdt:app:take:usdt:app:give";
    for links in ["", "--testing perf-links"] {
        let traced = run(&format!("{pools} {links}"), "pools ways");
        let figures =
            [0, 1, 2].map(|at| ["allocated", "live"].map(|key| amount(&pool(&traced, at)[key])));
        assert_eq!(
            figures,
            [[(10, 1000), (5, 500)], [(20, 4000), (10, 2000)], [(30, 9000), (15, 4500)]]
        );
        assert_eq!(
            traced.view("live --layer usdt:app:take").of("other_ways;marked_get").blocks,
            15
        );
        assert_eq!(traced.view("live --layer jump_get").of("other_ways").blocks, 5);
    }
}

#[test]
pub fn blocks_of_a_slab_that_is_given_back_are_not_stranded() {
    assert_eq!(amount(&run(POOL, "pools slabs").process()["stranded"]), (100, 25_600));
}

#[test]
pub fn member_function_that_throws_is_traced_unharmed_by_either_name() {
    for take in ["Pool::get,size=arg1", "_ZN3app4PoolIiE3getEm,size=64"] {
        let traced = run(
            &format!("--pool {take}:Pool<int>::put(void*),ptr=arg1"),
            "pool_class exhausts 100",
        );
        assert_eq!(text(&traced.output.stdout), "unharmed\n");
        assert_eq!(
            ["allocated", "live"].map(|key| amount(&pool(&traced, 0)[key])),
            [(100, 6400), (50, 3200)]
        );
    }
    let traced = run("--pool Pool::get:Pool::put(void*),ptr=arg1", "pool_class exhausts 100");
    assert!(traced.verdict() == "unknown" && traced.report("").contains("size=arg1"));
}

#[test]
fn wrong_name_gets_the_closest() {
    let (dir, target) = (TestDir::new(), Running::ready("service serves"));
    for (line, status, message) in [
        (
            "run --pool pool_gte:pool_put -- pools slabs",
            125,
            "pool_gte was not found; the closest names are pool_get",
        ),
        (
            "run --pool usdt:app:tak:usdt:app:give -- pools ways",
            125,
            "the closest names are usdt:app:take",
        ),
        ("run --pool Pool::get:Pool::put -- pool_class exhausts 1", 125, "give one of them whole"),
        ("run --pool pool_get:free -- pools slabs", 125, "are in different files"),
        ("run --pool pool_get -- pools slabs", 2, "expected ALLOC:FREE"),
        (
            &format!("attach -p {} --pool libx.so!get:put", target.pid()),
            1,
            "no file named libx.so is loaded",
        ),
    ] {
        let output = dir.tracer(line).output().unwrap();
        assert!(
            output.status.code() == Some(status) && text(&output.stderr).contains(message),
            "{line}: {output:?}"
        );
    }
}
