use std::{ops::Deref, rc::Rc, sync::Arc};

use nearwire::{Endpoint, Worker};

fn send_a_borrow(worker: &mut Worker, peer: Endpoint, bytes: &[u8]) {
    let _ = worker.start_send(peer, 1, bytes); //~ E0521
}

fn receive_into_a_borrow(worker: &mut Worker, buffer: &mut [u8]) {
    let _ = worker.start_recv(1, buffer); //~ E0521
}

fn touch_it_before_the_wait(worker: &mut Worker, buffer: Vec<u8>) -> u8 {
    let _request = worker.start_recv(1, buffer);
    buffer[0] //~ E0382
}

fn wait_twice(worker: &mut Worker) {
    let request = worker.start_recv(1, vec![0]);
    let _ = worker.wait(request);
    let _ = worker.wait(request); //~ E0382
}

fn receive_into_shared_bytes(worker: &mut Worker, buffer: Arc<[u8]>) {
    let _ = worker.start_recv(1, buffer); //~ E0277
}

fn send_what_only_this_thread_may_drop(worker: &mut Worker, peer: Endpoint, bytes: Rc<[u8]>) {
    let _ = worker.start_send(peer, 1, bytes); //~ E0277
}

struct Inline([u8; 8]);

impl Deref for Inline {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

fn send_bytes_that_move_with_the_request(worker: &mut Worker, peer: Endpoint, bytes: Inline) {
    let _ = worker.start_send(peer, 1, bytes); //~ E0277
}

fn use_raw_memory_without_unsafe(worker: &mut Worker, peer: Endpoint, memory: *mut [u8]) {
    let _ = worker.start_send_raw(peer, 1, memory); //~ E0133
    let _ = worker.start_recv_raw(1, memory); //~ E0133
}

fn allowed(worker: &mut Worker, peer: Endpoint, shared: Arc<[u8]>, memory: *mut [u8]) {
    let _ = worker.start_send(peer, 1, shared);
    let _ = worker.start_send(peer, 1, &b"static"[..]);
    let buffer = worker.buffer(8).unwrap();
    let _ = worker.start_recv(1, buffer);
    let _ = unsafe { worker.start_recv_raw(1, memory) };
}
