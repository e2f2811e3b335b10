use nearwire::{
    Endpoint, Worker,
    ring::{Consumer, Producer},
};

fn keep_a_received_message(worker: &mut Worker) {
    let mut kept = None;
    let _ = worker.recv_with(1, |_, bytes| kept = Some(bytes)); //~ E0521
}

fn return_a_received_message(worker: &mut Worker) {
    let _ = worker.recv_with(1, |_, bytes| bytes); //~ uncoded
}

fn keep_the_room_of_a_send(worker: &mut Worker, peer: Endpoint) {
    let mut kept = None;
    let _ = worker.send_with(peer, 1, 8, |room| kept = Some(room)); //~ E0521
}

fn make_progress_under_a_message(worker: &mut Worker) {
    let _ = worker.recv_with(1, |_, _| worker.progress()); //~ E0500 E0501
}

fn keep_the_room_of_a_frame(producer: &mut Producer) {
    let mut kept = None;
    let _ = producer.push_with(8, |room| kept = Some(room)); //~ E0521
}

fn hold_a_frame_across_pop(consumer: &mut Consumer) -> u8 {
    let frame = consumer.peek().unwrap().unwrap();
    consumer.pop(); //~ E0499
    frame[0]
}

fn hold_a_frame_after_its_ring(mut consumer: Consumer) -> u8 {
    let frame = consumer.peek().unwrap().unwrap();
    drop(consumer); //~ E0505
    frame[0]
}

fn allowed(worker: &mut Worker, consumer: &mut Consumer) -> Vec<u8> {
    let first = consumer.peek().unwrap().unwrap()[0];
    consumer.pop();
    worker.recv_with(u64::from(first), |_, bytes| bytes.to_vec()).unwrap()
}
