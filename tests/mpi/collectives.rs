//! An MPI program's collectives under `nearwire exec`.

use std::{fs, path::PathBuf, process::Command};

use crate::{
    launch::{Ended, bare, finish},
    library::{Mpi, Way::Exec, wrapper},
    tree::{Tree, source},
};

const PARTS: [&str; 8] =
    ["hooks", "large_counts", "moves", "others", "progress", "reductions", "spare_room", "threads"];

/// Each rank is then a host of its own.
const TCP: (&str, &str) = ("NEARWIRE_LANES", "tcp");

/// Both libraries, each with `collectives.c` as its program.
fn libraries() -> impl Iterator<Item = Mpi> {
    let build = |mpi: &Mpi| {
        _ = mpi.tree.compile(&wrapper(&mpi.compiler), &[source("tests/mpi/collectives.c")])
    };
    [Mpi::open_mpi(), Mpi::mpich("ucx")].into_iter().flatten().inspect(build)
}

/// How many calls each rank has run, and how many it has passed on. All ranks must say the same.
#[track_caller]
fn counts(mpi: &Mpi, ranks: usize, parts: &[&str], settings: &[(&str, &str)]) -> [usize; 2] {
    let ended = mpi.run(Exec, ranks, parts, settings);
    ended.assert(0, "");
    assert_eq!(ended.reports(), parts, "{ended:#?}");
    ["run: ", "passed on: "].map(|heading| fewest(&ended, heading, ranks))
}

#[track_caller]
fn fewest(ended: &Ended, heading: &str, ranks: usize) -> usize {
    let lines = ended
        .stderr
        .lines()
        .filter_map(|line| line.split_once("MPI collectives ")?.1.strip_prefix(heading));
    let counts = Vec::from_iter(lines.map(|it| it.split(',').next().unwrap().parse().unwrap()));
    assert_eq!(counts.len(), ranks, "{ended:#?}");
    counts.into_iter().min().unwrap()
}

#[test]
fn collectives_give_what_the_library_gives() {
    for mpi in libraries() {
        for ranks in [2, 3] {
            let [run, passed] = counts(&mpi, ranks, &PARTS, &[]);
            assert!(run > 1000 && passed < 250, "{run} were run, and {passed} passed on");
        }
        assert!(counts(&mpi, 3, &PARTS, &[TCP])[0] > 1000);
        // Of these, the calls with a datatype that must be packed on some rank are the library's.
        assert_eq!(counts(&mpi, 2, &["long_moves"], &[]), [26, 10]);
        assert_eq!(counts(&mpi, 2, &["others"], &[]), [0, 4]);
        assert_eq!(counts(&mpi, 2, &["halves"], &[])[1], 0);
    }
}

#[test]
#[ignore = "takes a minute"]
fn collectives_give_what_the_library_gives_on_more_ranks() {
    for mpi in libraries() {
        assert!(counts(&mpi, 5, &PARTS, &[])[0] > 1000);
        assert!(counts(&mpi, 5, &["long_moves"], &[])[0] > 0);
        // Without the `cma` mover, crowded ranks put long blocks on their boards.
        assert!(counts(&mpi, 5, &["long_moves"], &[("NEARWIRE_MOVERS", "ring")])[0] > 0);
        // Between hosts, short blocks of so many ranks travel in bundles.
        assert!(counts(&mpi, 10, &["moves"], &[TCP])[0] > 300);
        assert!(counts(&mpi, 3, &["long_moves"], &[TCP])[0] > 0);
    }
}

#[test]
fn a_wait_moves_all_of_open_mpi_s_requests_though_its_probes_do_not() {
    let Some(mpi) = libraries().next() else { return };
    let seldom = ("OMPI_MCA_opal_common_ucx_progress_iterations", "2000000000");
    assert_eq!(counts(&mpi, 2, &["progress"], &[seldom]), [3, 0]);
}

#[test]
fn twenty_thousand_communicators_leave_nothing_behind() {
    libraries().for_each(|mpi| assert_eq!(counts(&mpi, 2, &["churn"], &[]), [22_000, 0]));
}

#[test]
fn sums_have_the_same_bits_in_every_run_and_library() {
    let runs = libraries().flat_map(|mpi| [(); 2].map(|()| mpi.run(Exec, 5, &["bits"], &[])));
    let hashes =
        Vec::from_iter(runs.inspect(|ended| ended.assert(0, "")).map(|ended| ended.stdout));
    assert!(hashes.iter().all(|it| it.contains("hash") && *it == hashes[0]), "{hashes:?}");
}

#[test]
fn ranks_that_disagree_get_an_error() {
    for mpi in libraries() {
        for settings in [&[][..], &[TCP]] {
            mpi.run(Exec, 2, &["disagreement"], settings)
                .assert(0, "the ranks disagree about a collective");
        }
    }
}

#[test]
fn a_rank_that_has_gone_is_named() {
    let Some(mpi) = libraries().next() else { return };
    // Otherwise the launcher, of Open MPI 5 or of 4, ends the other rank before it can say so.
    let outlive =
        ["PRTE_MCA_prte_allowed_exit_without_sync", "OMPI_MCA_orte_allowed_exit_without_sync"];
    let ended = mpi.run(Exec, 2, &["death"], &outlive.map(|name| (name, "1")));
    assert!(ended.stderr.contains("a collective has failed: rank 1"), "{ended:#?}");
}

#[test]
fn one_rank_that_has_them_off_is_enough() {
    for mpi in libraries() {
        assert_eq!(
            counts(&mpi, 2, &["large_counts", "progress"], &[("NEARWIRE_COLLECTIVES", "off")]),
            [0, 4]
        );
        let (program, real) = (mpi.tree.path("program"), mpi.tree.path("real"));
        fs::rename(&program, &real).unwrap();
        let script = "#!/bin/sh\n[ \"$PMI_RANK$PMIX_RANK\" = 1 ] && export NEARWIRE_COLLECTIVES=off\nexec \"${0%/*}/real\" \"$@\"\n";
        fs::write(mpi.tree.path("script"), script).unwrap();
        finish(bare("install").arg(mpi.tree.path("script")).arg(program)).assert(0, "");
        assert_eq!(counts(&mpi, 3, &["progress"], &[]), [0, 3]);
    }
}

#[test]
fn fortran_gets_them_too() {
    // conda-forge's MPICH has its modules from a newer compiler than Debian's.
    for (mpi, flag) in [(Mpi::open_mpi(), "-DMODULE"), (Mpi::mpich("ucx"), "-UMODULE")] {
        let Some(mpi) = mpi else { continue };
        let name = mpi.compiler.file_name().unwrap().to_str().unwrap().replace("mpicc", "mpifort");
        mpi.tree.compile(
            wrapper(&mpi.compiler.with_file_name(name)).args([
                "-cpp",
                flag,
                "-fallow-argument-mismatch",
            ]),
            &[source("tests/mpi/collectives.f90")],
        );
        assert_eq!(counts(&mpi, 3, &["fortran"], &[]), [6, 0]);
    }
}

fn other_library(tree: &Tree, flags: &[&str]) -> PathBuf {
    let built = tree.compile(
        Command::new("cc").args(["-shared", "-fPIC"]).args(flags),
        &[source("tests/mpi/profiler.c")],
    );
    fs::rename(built, tree.path("libother.so")).unwrap();
    tree.path("libother.so")
}

#[test]
fn a_profiler_still_sees_each_call() {
    let Some(mpi) = Mpi::open_mpi() else { return };
    let profiler = other_library(&mpi.tree, &[]);
    mpi.tree.compile(&wrapper(&mpi.compiler), &[source("tests/mpi/collectives.c"), profiler]);
    let ended = mpi.run(Exec, 2, &["progress"], &[]);
    ended.assert(0, "MPI collectives run: 3, Barrier 2, Bcast 1");
    assert_eq!(ended.stderr.matches("the other library has a barrier").count(), 4);
}

#[test]
fn a_serial_program_keeps_its_stand_in_for_mpi() {
    let tree = Tree::new();
    let library = other_library(&tree, &["-DSERIAL"]);
    fs::write(
        tree.path("main.c"),
        "int MPI_Barrier(long); int main(void) { return MPI_Barrier(7); }",
    )
    .unwrap();
    let program = tree.compile(&Command::new("cc"), &[tree.path("main.c"), library]);
    finish(tree.exec().arg(program)).assert(7, "the other library has a barrier");
}
