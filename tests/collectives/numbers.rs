//! The types and operations of reductions.

use std::fmt::Debug;

use nearwire::{
    Error, Group, Number, Op, Worker, bytemuck,
    half::{bf16, f16},
    sim::{RankResult, Sim},
};

use crate::cluster;

/// Long enough for the vector loop and its tail, and for two runs of 16-bit floats.
const ITEMS: usize = 327;

/// An operation, and what it must do.
type Meaning<T> = (Op, fn(T, T) -> T);

fn check<T: Number + PartialEq + Debug>(
    (worker, group): (&mut Worker, &Group),
    value: impl Fn(i64) -> T,
    table: &[Meaning<T>],
) -> RankResult {
    let of = |rank: usize, at: usize| value(((rank * 37 + at * 11) % 23) as i64 - 9);
    for &(op, serial) in table {
        let mut items = Vec::from_iter((0..ITEMS).map(|at| of(group.rank(), at)));
        group.allreduce_in_place(worker, &mut items, op)?;
        let expected = |at| (0..group.size()).map(|rank| of(rank, at)).reduce(serial).unwrap();
        assert_eq!(items, Vec::from_iter((0..ITEMS).map(expected)), "{op:?}");
    }
    Ok(())
}

#[test]
fn each_operation_on_each_type_gives_its_serial_result() {
    let run = Sim::new(3).run(|rank| {
        let group = rank.world()?;
        macro_rules! each {
            ($($type:ty),* => $table:tt) => {$(
                check::<$type>((&mut rank.worker, &group), |number| number as $type, &$table)?;
            )*};
        }
        each!(i8, i16, i32, i64, isize, u8, u16, u32, u64, usize => [
            (Op::Sum, |a, b| a.wrapping_add(b)),
            (Op::Product, |a, b| a.wrapping_mul(b)),
            (Op::Min, Ord::min),
            (Op::Max, Ord::max),
            (Op::And, |a, b| a & b),
            (Op::Or, |a, b| a | b),
            (Op::Xor, |a, b| a ^ b),
        ]);
        each!(f32, f64 => [
            (Op::Sum, |a, b| a + b),
            (Op::Product, |a, b| a * b),
            (Op::Min, |a, b| a.min(b)),
            (Op::Max, |a, b| a.max(b)),
        ]);
        macro_rules! halves {
            ($($type:ty),*) => {$(
                check((&mut rank.worker, &group), |number| <$type>::from_f32((number % 4) as f32), &[
                    (Op::Sum, |a, b| a + b),
                    (Op::Product, |a, b| a * b),
                    (Op::Min, <$type>::min),
                    (Op::Max, <$type>::max),
                ])?;
            )*};
        }
        halves!(f16, bf16);
        let mut nans = [f32::from_bits(0xffc0_0001 + rank.index() as u32); ITEMS];
        group.allreduce_in_place(&mut rank.worker, &mut nans, Op::Sum)?;
        assert_eq!(nans.map(f32::to_bits), [0x7fc0_0000; ITEMS]);
        let refused = group.allreduce_in_place(&mut rank.worker, &mut [1.0], Op::Xor);
        assert!(matches!(refused, Err(Error::Misuse(why)) if why.contains("for integers")));
        for (op, expected) in [(Op::Min, 1.0), (Op::Max, 2.0)] {
            let mut items = [0, 1, 2].map(|at| [f64::NAN, 1.0, 2.0][(at + rank.index()) % 3]);
            group.allreduce_in_place(&mut rank.worker, &mut items, op)?;
            assert_eq!(items, [expected; 3]);
        }
        Ok(())
    });
    run.unwrap();
}

#[test]
fn a_closure_takes_items_of_any_size() {
    let run = Sim::new(5).run(|rank| {
        let (group, own) = (rank.world()?, rank.index() as u8);
        for count in [0, 4, 100_001] {
            let mut items = Vec::from_iter((0..count).map(|at| [at as u8 ^ own, own, 7]));
            group.allreduce_in_place(&mut rank.worker, &mut items, <[u8; 3]>::max)?;
            let highest = |at| (0..5).map(|rank| [at as u8 ^ rank, rank, 7]).max().unwrap();
            assert!(items.into_iter().eq((0..count).map(highest)));
        }
        Ok(group.allreduce_in_place(&mut rank.worker, &mut [(); 9], |(), ()| ())?)
    });
    run.unwrap();
}

#[test]
fn a_sum_of_floats_has_the_same_bits_on_every_rank_schedule_and_kind_of_buffer() {
    for (ranks, items) in [(6, 50), (7, 50), (6, 40_000)] {
        let value = |rank: usize, at| ((rank * 31 + at) as f32).sin() * 10f32.powi(rank as i32);
        let sums = (0..4).flat_map(|seed| {
            let run = cluster(ranks, 3).seed(seed).run(|rank| {
                let (group, own) = (rank.world()?, rank.index());
                let mut input = Vec::from_iter((0..items).map(|at| value(own, at)));
                let mut heap = rank.worker.buffer(4 * items)?;
                heap.copy_from_slice(bytemuck::cast_slice(&input));
                let in_heap = (seed as usize + own).is_multiple_of(2);
                let sum =
                    if in_heap { bytemuck::cast_slice_mut(&mut heap) } else { &mut input[..] };
                group.allreduce_in_place(&mut rank.worker, sum, Op::Sum)?;
                Ok(Vec::from_iter(sum.iter().map(|sum| sum.to_bits())))
            });
            run.unwrap().results.into_iter().flatten()
        });
        let sums = Vec::from_iter(sums);
        assert!(sums.iter().all(|sum| *sum == sums[0]));
        let backwards = |at| (0..ranks).rev().map(|rank| value(rank, at)).sum::<f32>().to_bits();
        assert!(!(0..items).map(backwards).eq(sums[0].clone()), "the order makes no difference");
    }
}
