use nearwire::{Endpoint, Result, Worker};

fn read_while_it_is_received_into(worker: &mut Worker, buffer: &mut [u8]) -> Result<u8> {
    worker.scope(|scope| {
        let _ = scope.start_recv(1, buffer);
        Ok(buffer[0]) //~ E0503
    })
}

fn write_while_it_is_sent(worker: &mut Worker, peer: Endpoint, bytes: &mut [u8]) -> Result<()> {
    worker.scope(|scope| {
        let bytes = bytes;
        let _ = scope.start_send(peer, 1, bytes);
        bytes[0] = 1; //~ E0506
        Ok(())
    })
}

fn receive_into_it_twice(worker: &mut Worker, buffer: &mut [u8]) -> Result<()> {
    worker.scope(|scope| {
        let _ = scope.start_recv(1, buffer);
        let _ = scope.start_recv(2, buffer); //~ E0499
        Ok(())
    })
}

fn forget_the_request_and_reuse_it(worker: &mut Worker, buffer: &mut Vec<u8>) -> Result<()> {
    worker.scope(|scope| {
        std::mem::forget(scope.start_recv(1, buffer));
        buffer.shrink_to_fit(); //~ E0499
        Ok(())
    })
}

fn free_it(worker: &mut Worker, peer: Endpoint, bytes: Vec<u8>) -> Result<()> {
    worker.scope(|scope| {
        let _ = scope.start_send(peer, 1, &bytes); //~ E0597
        drop(bytes); //~ E0505
        Ok(())
    })
}

fn receive_into_a_local(worker: &mut Worker) -> Result<()> {
    worker.scope(|scope| {
        let mut local = [0; 8];
        let _ = scope.start_recv(1, &mut local); //~ E0597
        Ok(())
    })
}

fn lend_the_outer_scope_a_buffer_of_the_inner(worker: &mut Worker) -> Result<()> {
    worker.scope(|outer| {
        let mut local = [0; 8];
        outer.scope(|inner| inner.recv(1, &mut local))?;
        let _ = outer.start_recv(1, &mut local); //~ E0597
        Ok(())
    })
}

fn drop_the_worker_first(mut worker: Worker) -> Result<()> {
    worker.scope(|_| Ok(drop(worker))) //~ E0505
}

fn keep_the_scope(worker: &mut Worker) {
    let mut kept = None;
    let _ = worker.scope(|scope| Ok(kept = Some(scope))); //~ E0521
}

fn allowed(worker: &mut Worker, buffer: &mut [u8]) -> Result<u8> {
    worker.scope(|scope| {
        let request = scope.start_recv(1, buffer);
        let (_, given_back) = scope.wait(request)?;
        Ok(given_back[0] += 1)
    })?;
    Ok(buffer[0])
}
