use std::rc::Rc;

use nearwire::{
    Address, Buffer, Context, Endpoint, Error, Request, Scope, Worker,
    ring::{Consumer, Producer},
};

fn send<T: Send>() {}
fn sync<T: Sync>() {}
fn clone<T: Clone>() {}

fn refused() {
    sync::<Worker>(); //~ E0277
    sync::<Scope<'_, '_>>(); //~ E0277
    send::<Request<Rc<[u8]>>>(); //~ E0277
    clone::<Worker>(); //~ E0277
    clone::<Request<Vec<u8>>>(); //~ E0277
    clone::<Producer>(); //~ E0277
    clone::<Consumer>(); //~ E0277
}

fn allowed() {
    send::<(Worker, Scope<'_, '_>, Request<Buffer>, Producer, Consumer)>();
    send::<(Context, Buffer, Address, Endpoint, Error)>();
    sync::<(Context, Buffer, Address, Endpoint, Error)>();
}
