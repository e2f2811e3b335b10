//! The collectives that run while the caller does something else.
#![allow(unsafe_code)]

use std::ops::DerefMut;

use bytemuck::Pod;
use stable_deref_trait::StableDeref;

use super::{
    Group, Reduction,
    arguments::{Buffers, Checked, Collective, Kind},
    blocks::counted,
    reduction::Kernel,
    span::{Source, Target},
};
use crate::{
    Request, Scope, Worker,
    api::Aliased,
    engine::{Engine, Posted, Refusal},
};

/// What can start a collective on the buffers `B`. A [`Worker`] or a [`Job`](crate::Job) takes owned ones, such as
/// `Vec<T>`. A [`Scope`] takes slices.
#[allow(private_bounds)]
pub trait Starter<B>: Start<B> {}

pub(crate) trait Start<B> {
    /// Posts an operation on the memory that `point` finds in `buffers`, and sees that those outlast it.
    fn start<M>(
        &mut self,
        buffers: B,
        point: impl FnOnce(&mut B) -> M,
        post: impl FnOnce(&mut Engine, M) -> Result<Posted, Refusal>,
    ) -> Request<B>;
}

impl<B: Send + 'static> Starter<B> for Worker {}

impl<B: Send + 'static> Start<B> for Worker {
    fn start<M>(
        &mut self,
        buffers: B,
        point: impl FnOnce(&mut B) -> M,
        post: impl FnOnce(&mut Engine, M) -> Result<Posted, Refusal>,
    ) -> Request<B> {
        Self::start(self, buffers, point, post)
    }
}

/// Buffers that outlive a scope, whatever becomes of their request.
trait Borrowed<'env>: 'env {}

impl Borrowed<'_> for () {}
impl<'env, 'a: 'env, T> Borrowed<'env> for &'a mut [T] {}
impl<'env, 'a: 'env, 'b: 'env, T> Borrowed<'env> for (&'a [T], &'b mut [T]) {}

impl<'env, B: Borrowed<'env>> Starter<B> for Scope<'_, 'env> {}

impl<'env, B: Borrowed<'env>> Start<B> for Scope<'_, 'env> {
    fn start<M>(
        &mut self,
        buffers: B,
        point: impl FnOnce(&mut B) -> M,
        post: impl FnOnce(&mut Engine, M) -> Result<Posted, Refusal>,
    ) -> Request<B> {
        Scope::start(self, buffers, point, post)
    }
}

/// Each of these returns at once. [`Worker::wait`] ends its request, and gives back the buffers. Meanwhile the
/// collective goes on in any call of the worker's that makes progress, and in the service thread while there is none.
/// It waits for such a call if it reduces by a closure, or while the worker has a packed operation. If the closure
/// panics, the request fails.
///
/// A group's collectives run one after the other, in the order of their calls. Those of different groups run at once,
/// so each that should overlap with others needs [a context of its own](Self::with_context).
///
/// ```
/// # let mut job = nearwire::Job::from_env()?;
/// # let world = job.world()?;
/// let request = world.start_allreduce(&mut job, vec![1.5; 1000], vec![0.0; 1000], nearwire::Op::Sum);
/// // Compute here.
/// let (_, (_input, sums)) = job.wait(request)?;
/// # assert_eq!(sums, [1.5; 1000]);
/// # Ok::<(), nearwire::Error>(())
/// ```
///
/// A request that is dropped goes on. One that is [cancelled](Worker::cancel) ends the group.
impl Group {
    /// Starts a [`barrier`](Self::barrier).
    pub fn start_barrier(&self, worker: &mut impl Starter<()>) -> Request<()> {
        let nothing = |_: &mut ()| (Target::empty().source(), Target::empty());
        self.start_moving(worker, (), nothing, |_| Ok(Collective::barrier()))
    }

    /// Starts a [`bcast`](Self::bcast).
    pub fn start_bcast<T: Pod, O: StableDeref<Target = [T]> + DerefMut>(
        &self,
        worker: &mut impl Starter<O>,
        root: usize,
        items: O,
    ) -> Request<O> {
        self.start_moving(worker, items, in_place, |(_, items)| {
            Collective::bcast(self, root, items)
        })
    }

    /// Starts an [`allreduce_in_place`](Self::allreduce_in_place).
    pub fn start_allreduce_in_place<T: Pod, O: StableDeref<Target = [T]> + DerefMut>(
        &self,
        worker: &mut impl Starter<O>,
        items: O,
        op: impl Reduction<T> + Send + 'static,
    ) -> Request<O> {
        self.start_reducing(worker, items, in_place, op, |kernel, buffers| {
            Collective::reduce(self, None, kernel, buffers)
        })
    }

    /// Starts a [`scatter`](Self::scatter).
    pub fn start_scatter<
        T: Pod,
        I: StableDeref<Target = [T]>,
        O: StableDeref<Target = [T]> + DerefMut,
    >(
        &self,
        worker: &mut impl Starter<(I, O)>,
        root: usize,
        input: I,
        output: O,
    ) -> Request<(I, O)> {
        self.start_moving(worker, (input, output), apart, |buffers| {
            Collective::rooted(self, (Kind::Scatter, root), None, buffers)
        })
    }

    /// Starts a [`scatterv`](Self::scatterv).
    pub fn start_scatterv<
        T: Pod,
        I: StableDeref<Target = [T]>,
        O: StableDeref<Target = [T]> + DerefMut,
    >(
        &self,
        worker: &mut impl Starter<(I, O)>,
        root: usize,
        input: I,
        counts: &[usize],
        output: O,
    ) -> Request<(I, O)> {
        self.start_moving(worker, (input, output), apart, |buffers| {
            Collective::rooted(self, (Kind::Scatter, root), counted::<T>(counts), buffers)
        })
    }

    /// Starts a [`gather`](Self::gather).
    pub fn start_gather<
        T: Pod,
        I: StableDeref<Target = [T]>,
        O: StableDeref<Target = [T]> + DerefMut,
    >(
        &self,
        worker: &mut impl Starter<(I, O)>,
        root: usize,
        input: I,
        output: O,
    ) -> Request<(I, O)> {
        self.start_moving(worker, (input, output), apart, |buffers| {
            Collective::rooted(self, (Kind::Gather, root), None, buffers)
        })
    }

    /// Starts a [`gatherv`](Self::gatherv).
    pub fn start_gatherv<
        T: Pod,
        I: StableDeref<Target = [T]>,
        O: StableDeref<Target = [T]> + DerefMut,
    >(
        &self,
        worker: &mut impl Starter<(I, O)>,
        root: usize,
        input: I,
        output: O,
        counts: &[usize],
    ) -> Request<(I, O)> {
        self.start_moving(worker, (input, output), apart, |buffers| {
            Collective::rooted(self, (Kind::Gather, root), counted::<T>(counts), buffers)
        })
    }

    /// Starts an [`allgather`](Self::allgather).
    pub fn start_allgather<
        T: Pod,
        I: StableDeref<Target = [T]>,
        O: StableDeref<Target = [T]> + DerefMut,
    >(
        &self,
        worker: &mut impl Starter<(I, O)>,
        input: I,
        output: O,
    ) -> Request<(I, O)> {
        self.start_moving(worker, (input, output), apart, |buffers| {
            Collective::allgather(self, None, buffers)
        })
    }

    /// Starts an [`allgatherv`](Self::allgatherv).
    pub fn start_allgatherv<
        T: Pod,
        I: StableDeref<Target = [T]>,
        O: StableDeref<Target = [T]> + DerefMut,
    >(
        &self,
        worker: &mut impl Starter<(I, O)>,
        input: I,
        output: O,
        counts: &[usize],
    ) -> Request<(I, O)> {
        self.start_moving(worker, (input, output), apart, |buffers| {
            Collective::allgather(self, counted::<T>(counts), buffers)
        })
    }

    /// Starts an [`alltoall`](Self::alltoall).
    pub fn start_alltoall<
        T: Pod,
        I: StableDeref<Target = [T]>,
        O: StableDeref<Target = [T]> + DerefMut,
    >(
        &self,
        worker: &mut impl Starter<(I, O)>,
        input: I,
        output: O,
    ) -> Request<(I, O)> {
        self.start_moving(worker, (input, output), apart, |buffers| {
            Collective::alltoall(self, size_of::<T>(), buffers)
        })
    }

    /// Starts an [`alltoallv`](Self::alltoallv).
    pub fn start_alltoallv<
        T: Pod,
        I: StableDeref<Target = [T]>,
        O: StableDeref<Target = [T]> + DerefMut,
    >(
        &self,
        worker: &mut impl Starter<(I, O)>,
        input: I,
        send_counts: &[usize],
        output: O,
        receive_counts: &[usize],
    ) -> Request<(I, O)> {
        self.start_moving(worker, (input, output), apart, |buffers| {
            Collective::alltoallv(self, [send_counts, receive_counts], size_of::<T>(), buffers)
        })
    }

    /// Starts a [`reduce`](Self::reduce).
    pub fn start_reduce<
        T: Pod,
        I: StableDeref<Target = [T]>,
        O: StableDeref<Target = [T]> + DerefMut,
    >(
        &self,
        worker: &mut impl Starter<(I, O)>,
        root: usize,
        input: I,
        output: O,
        op: impl Reduction<T> + Send + 'static,
    ) -> Request<(I, O)> {
        self.start_reducing(worker, (input, output), apart, op, |kernel, buffers| {
            Collective::reduce(self, Some(root), kernel, buffers)
        })
    }

    /// Starts an [`allreduce`](Self::allreduce).
    pub fn start_allreduce<
        T: Pod,
        I: StableDeref<Target = [T]>,
        O: StableDeref<Target = [T]> + DerefMut,
    >(
        &self,
        worker: &mut impl Starter<(I, O)>,
        input: I,
        output: O,
        op: impl Reduction<T> + Send + 'static,
    ) -> Request<(I, O)> {
        self.start_reducing(worker, (input, output), apart, op, |kernel, buffers| {
            Collective::reduce(self, None, kernel, buffers)
        })
    }

    /// Starts a [`reduce_scatter`](Self::reduce_scatter).
    pub fn start_reduce_scatter<
        T: Pod,
        I: StableDeref<Target = [T]>,
        O: StableDeref<Target = [T]> + DerefMut,
    >(
        &self,
        worker: &mut impl Starter<(I, O)>,
        input: I,
        output: O,
        op: impl Reduction<T> + Send + 'static,
    ) -> Request<(I, O)> {
        self.start_reducing(worker, (input, output), apart, op, |kernel, buffers| {
            Collective::reduce_scatter(self, None, kernel, buffers)
        })
    }

    /// Starts a [`reduce_scatterv`](Self::reduce_scatterv).
    pub fn start_reduce_scatterv<
        T: Pod,
        I: StableDeref<Target = [T]>,
        O: StableDeref<Target = [T]> + DerefMut,
    >(
        &self,
        worker: &mut impl Starter<(I, O)>,
        input: I,
        counts: &[usize],
        output: O,
        op: impl Reduction<T> + Send + 'static,
    ) -> Request<(I, O)> {
        self.start_reducing(worker, (input, output), apart, op, |kernel, buffers| {
            Collective::reduce_scatter(self, counted::<T>(counts), kernel, buffers)
        })
    }

    fn start_moving<B>(
        &self,
        worker: &mut impl Starter<B>,
        buffers: B,
        point: unsafe fn(&mut B) -> Buffers<'static>,
        check: impl FnOnce(Buffers<'static>) -> Checked<'static>,
    ) -> Request<B> {
        // SAFETY: a starter keeps the buffers until the request has ended, and plain data may be used on any thread.
        unsafe {
            worker.start(buffers, |it| point(it), |engine, it| self.start(engine, check(it)?))
        }
    }

    fn start_reducing<T, B>(
        &self,
        worker: &mut impl Starter<B>,
        buffers: B,
        point: unsafe fn(&mut B) -> Buffers<'static>,
        op: impl Reduction<T> + Send + 'static,
        check: impl FnOnce(Kernel<'static>, Buffers<'static>) -> Checked<'static>,
    ) -> Request<B> {
        let (op, address) = Aliased::new(Box::new(op), |it| &raw const **it);
        let mut op = Some(op);
        // SAFETY: as in `start_moving`. The request keeps the closure, which until then outlives this call.
        unsafe {
            worker.start(
                buffers,
                |it| point(it),
                |engine, buffers| {
                    let kernel =
                        std::mem::transmute::<Kernel, Kernel<'static>>((*address).kernel()?);
                    let posted = self.start(engine, check(kernel, buffers)?)?;
                    if let (Posted::Pending(id), true) = (posted, kernel.is_foreign()) {
                        engine.requests().keep(id, Box::new(op.take()));
                    }
                    Ok(posted)
                },
            )
        }
    }
}

/// # Safety
/// The result is used only while the buffers live, and nothing else uses them meanwhile.
unsafe fn apart<T: Pod>(
    (input, output): &mut (
        impl StableDeref<Target = [T]>,
        impl StableDeref<Target = [T]> + DerefMut,
    ),
) -> Buffers<'static> {
    // SAFETY: the caller's promise, and the items do not move with their owners.
    unsafe { (Source::from_raw(Source::of::<T>(input).raw()), in_place(output).1) }
}

/// # Safety
/// As for [`apart`].
unsafe fn in_place<T: Pod>(
    items: &mut (impl StableDeref<Target = [T]> + DerefMut),
) -> Buffers<'static> {
    // SAFETY: as in `apart`.
    let items = unsafe { Target::from_raw(Target::of::<T>(items).raw()) };
    (items.source(), items)
}
