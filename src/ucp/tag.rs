//! Tagged messages. A receive names no source, since the client makes that part of its tag.

use std::{num::NonZeroU64, ptr};

use super::{
    abi::*,
    data::{Data, Side},
    endpoint::Endpoint,
    progress::{Outbound, force, outcome},
    request::{Kind, NO_INFO, Request},
    status::{Answer, Status},
    worker::{Entered, Worker},
};
use crate::{
    engine::{Engine, Memory, Posted, Refusal},
    protocol::{EAGER_FLOOR, Label, Pattern, Serial, Source, wire::SHORT_PAYLOAD},
};

/// The matching context of the client's tags.
const TAGS: u64 = 0;

#[inline(always)]
fn pattern(tag: u64, mask: u64) -> Pattern {
    Pattern { source: Source::ANY, context: TAGS, tag: tag & mask, mask }
}

#[inline(always)]
fn label(tag: u64) -> Label {
    Label { context: TAGS, tag, data: 0 }
}

/// # Safety
/// As for [`Data::new`].
#[inline(never)]
unsafe fn send(
    endpoint: &Endpoint,
    buffer: Pointer,
    count: usize,
    tag: u64,
    param: Param,
    synchronous: bool,
) -> Pointer {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::new(buffer, count, param, Side::Source) };
    Status::or_request(|| send_data(endpoint, data?, tag, param, synchronous))
}

#[inline(always)]
fn send_data(
    endpoint: &Endpoint,
    Data { memory, pieces }: Data,
    tag: u64,
    param: Param,
    synchronous: bool,
) -> Answer<Pointer> {
    let (mut worker, to) = (endpoint.worker().enter(), endpoint.id);
    let posted = worker.worker.core.enter(
        #[inline(always)]
        |engine| {
            engine.prepare_send();
            if !param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
                return engine.send(to.peer, label(tag), synchronous, memory).map(Some);
            }
            (!synchronous && memory.len() <= EAGER_FLOOR)
                .then_some(())
                .ok_or(Refusal::WouldBlock)?;
            Ok(engine.inject_or_refuse(to.peer, label(tag), memory)?.map(Posted::Pending))
        },
    )?;
    let outbound = Outbound::new(to, !synchronous && memory.len() <= EAGER_FLOOR);
    Ok(match posted {
        Some(posted) => worker.sent(posted, outbound, pieces, param),
        None => pieces.finish().pointer(),
    })
}

pub(super) unsafe extern "C" fn ucp_tag_send_nbx(
    endpoint: &Endpoint,
    buffer: Pointer,
    count: usize,
    tag: u64,
    param: Param,
) -> Pointer {
    // SAFETY: UCP's headers ask for such a buffer.
    unsafe {
        if count > SHORT_PAYLOAD {
            return send_frame(endpoint, buffer, count, tag, param);
        }
        send_after(
            endpoint,
            buffer,
            count,
            tag,
            param,
            #[inline(always)]
            |engine, memory| {
                engine.prepare_send();
                engine.send_line(endpoint.id.peer, label(tag), memory).is_some()
            },
            send_frame,
        )
    }
}

/// # Safety
/// As for [`Data::new`].
#[inline(never)]
unsafe fn send_frame(
    endpoint: &Endpoint,
    buffer: Pointer,
    count: usize,
    tag: u64,
    param: Param,
) -> Pointer {
    // SAFETY: the caller's promise.
    unsafe {
        send_after(
            endpoint,
            buffer,
            count,
            tag,
            param,
            #[inline(always)]
            |engine, memory| engine.inject(endpoint.id.peer, label(tag), memory),
            |endpoint, buffer, count, tag, param| send(endpoint, buffer, count, tag, param, false),
        )
    }
}

/// Tries to write a plain message straight into the lane, which is all that most sends take.
///
/// # Safety
/// As for [`Data::new`].
#[inline(always)]
unsafe fn send_after(
    endpoint: &Endpoint,
    buffer: Pointer,
    count: usize,
    tag: u64,
    param: Param,
    inject: impl FnOnce(&mut Engine, Memory) -> bool,
    otherwise: unsafe fn(&Endpoint, Pointer, usize, u64, Param) -> Pointer,
) -> Pointer {
    // SAFETY: the caller's promise.
    if let Some(memory) = unsafe { Data::plain(buffer, count, param) }
        && !param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
        && let Some(mut worker) = endpoint.worker().enter_alone()
        && worker
            .worker
            .core
            .try_enter(
                #[inline(always)]
                |engine| inject(engine, memory).then_some(()),
            )
            .is_some()
    {
        return ptr::null_mut();
    }
    // SAFETY: the caller's promise.
    unsafe { otherwise(endpoint, buffer, count, tag, param) }
}

pub(super) unsafe extern "C" fn ucp_tag_send_sync_nbx(
    endpoint: &Endpoint,
    buffer: Pointer,
    count: usize,
    tag: u64,
    param: Param,
) -> Pointer {
    // SAFETY: UCP's headers ask for such a buffer.
    unsafe { send(endpoint, buffer, count, tag, param, true) }
}

impl Entered<'_> {
    /// Posts a receive. One that ends at once has its callback run now, as in UCX, if the client wants a request.
    /// With `ends_later`, that is left to the next progress.
    #[inline(always)]
    fn receive(
        &mut self,
        Data { memory, pieces }: Data,
        param: Param,
        ends_later: bool,
        post: impl FnOnce(&mut Engine, Memory) -> Result<Posted, Refusal>,
    ) -> Pointer {
        let request = self.start(param, Kind::Tag, pieces);
        let ended = self.worker.core.enter(
            #[inline(always)]
            |engine| {
                let mut posted = post(engine, memory)?;
                if ends_later {
                    posted = Posted::Pending(engine.request_for(posted));
                }
                Ok(match posted {
                    Posted::Done(it) => Some((
                        Status::OK,
                        ucp_tag_recv_info_t { sender_tag: it.label.tag, length: it.len },
                    )),
                    Posted::Pending(id) => {
                        if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
                            force(engine, id);
                        }
                        if !engine.is_pending(id) && !ends_later {
                            return Ok(Some(outcome(engine, id)));
                        }
                        request.header().id.set(id);
                        engine.requests().watch(id, request.token(0));
                        None
                    }
                })
            },
        );
        match ended {
            Ok(None) => request.handle(),
            Ok(Some((Status::CANCELLED, _))) => {
                self.withdraw(request, Status::NO_RESOURCE, NO_INFO).pointer()
            }
            Ok(Some((status, info))) if param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) => {
                self.complete(request, status, info);
                request.handle()
            }
            Ok(Some((status, info))) => {
                if let Some(room) = param.recv_info().get() {
                    // SAFETY: UCP's headers ask for room for it.
                    unsafe { room.cast::<ucp_tag_recv_info_t>().write(info) };
                }
                self.withdraw(request, status, info).pointer()
            }
            Err(refusal) => self.withdraw(request, refusal.into(), NO_INFO).pointer(),
        }
    }

    /// For a client that looks only at its own request, and not at what the call returns.
    #[cold]
    fn refuse(&mut self, param: Param, status: Status) -> Pointer {
        let request = self.start(param, Kind::Tag, Default::default());
        self.withdraw(request, status, NO_INFO).pointer()
    }
}

pub(super) unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: &Worker,
    buffer: Pointer,
    count: usize,
    tag: u64,
    mask: u64,
    param: Param,
) -> Pointer {
    // MPICH 5 never ends a receive from any source whose callback runs within this call.
    let ends_later = mask != u64::MAX
        && param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
        && param.user_data().is_present();
    // SAFETY: UCP's headers ask for such a buffer.
    unsafe {
        Data::with(
            buffer,
            count,
            param,
            Side::Target,
            #[inline(always)]
            move |data| match data {
                Ok(data) => worker.enter().receive(
                    data,
                    param,
                    ends_later,
                    #[inline(always)]
                    |engine, memory| engine.receive(pattern(tag, mask), memory),
                ),
                Err(status) => worker.enter().refuse(param, status),
            },
        )
    }
}

/// A message's handle is its serial, which is never zero.
pub(super) extern "C" fn ucp_tag_probe_nb(
    worker: &Worker,
    tag: u64,
    mask: u64,
    removes: i32,
    info: Out<'_, ucp_tag_recv_info_t>,
) -> Option<NonZeroU64> {
    let found: Answer<_> = worker.enter().run(
        #[inline(always)]
        |engine| {
            // Only a message that is removed needs a handle that names it.
            if removes == 0
                && let Some(message) = engine.peek_recent(&pattern(tag, mask))
            {
                return Some((u64::MAX, message.label.tag, message.len));
            }
            let (serial, message) = engine.seek(&pattern(tag, mask))?;
            if removes != 0 {
                engine.claim(serial);
            }
            Some((serial.0, message.label.tag, message.len))
        },
    );
    let (handle, sender_tag, length) = found.ok()??;
    info.write(ucp_tag_recv_info_t { sender_tag, length });
    NonZeroU64::new(handle)
}

pub(super) unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: &Worker,
    buffer: Pointer,
    count: usize,
    message: u64,
    param: Param,
) -> Pointer {
    let post = |engine: &mut Engine, memory| {
        engine.receive_stored(Serial(message), memory).map(Posted::Pending)
    };
    // SAFETY: UCP's headers ask for such a buffer.
    match unsafe { Data::new(buffer, count, param, Side::Target) } {
        Ok(data) => worker.enter().receive(data, param, false, post),
        Err(status) => worker.enter().refuse(param, status),
    }
}

/// As in UCX, only a tag receive can be cancelled, and its callback has run when this returns.
pub(super) extern "C" fn ucp_request_cancel(worker: &Worker, request: Request) {
    let mut worker = worker.enter();
    if request.status() != Status::IN_PROGRESS || request.header().kind != Kind::Tag {
        return;
    }
    let id = request.header().id.get();
    let ended = worker.run(|engine| {
        engine.cancel(id);
        let at = engine.requests().completions.iter().rposition(|&(ended, _)| ended == id)?;
        engine.requests().completions.remove(at);
        Some(outcome(engine, id))
    });
    if let Ok(Some((status, info))) = ended {
        worker.complete(request, status, info);
    }
}
