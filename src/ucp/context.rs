//! UCP's context: how its client wants requests made, and the memory that it has mapped.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::{
    abi::*,
    config::Settings,
    query::name_or,
    status::{Answer, LOG, Status},
};
use crate::{Config, engine::rma::Exposer};

#[derive(Debug)]
pub(super) struct Context {
    pub(super) shared: Arc<(Config, crate::Context)>,
    /// Each of the context's workers serves all of its memory.
    pub(super) exposer: Exposer,
    pub(super) features: u64,
    pub(super) name: Name,
    pub(super) requests: ClientPart,
}

/// The bytes that follow our own in each pooled request.
#[derive(Clone, Copy, Debug)]
pub(super) struct ClientPart {
    pub(super) size: usize,
    pub(super) init: RequestHook,
    pub(super) cleanup: RequestHook,
}

static LAST: Mutex<Weak<(Config, crate::Context)>> = Mutex::new(Weak::new());

/// The one that the program's messages use, or a new one with the same settings.
pub(crate) fn current_context() -> crate::Result<crate::Context> {
    match LAST.lock().unwrap_or_else(PoisonError::into_inner).upgrade() {
        Some(shared) => Ok(shared.1.clone()),
        None => crate::Context::with_config(Settings::from_env(None).config()?),
    }
}

/// An MPI library makes several contexts. With equal settings they share one topology, heap and set of devices.
fn share(config: Config) -> Answer<Arc<(Config, crate::Context)>> {
    let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(same) = last.upgrade().filter(|it| it.0 == config && !it.1.is_inherited()) {
        return Ok(same);
    }
    let shared = Arc::new((config.clone(), crate::Context::with_config(config)?));
    *last = Arc::downgrade(&shared);
    Ok(shared)
}

pub(super) extern "C" fn ucp_init_version(
    _major: u32,
    _minor: u32,
    params: Fields<ucp_params_t>,
    settings: Option<&Settings>,
    context: Out<'_, Box<Context>>,
) -> Status {
    Status::of(|| {
        let mut config =
            settings.map_or_else(|| Settings::from_env(None).config(), Settings::config)?;
        config.local_ranks =
            config.local_ranks.or(params.estimated_num_ppn().get().filter(|&it| it != 0));
        LOG.get_or_init(|| config.log);
        let shared = share(config)?;
        context.write(Box::new(Context {
            exposer: shared.1.exposer(),
            shared,
            features: params.features().get().unwrap_or(0),
            name: name_or(params.name(), "nearwire"),
            requests: ClientPart {
                size: params.request_size().get().unwrap_or(0),
                init: params.request_init().get().flatten(),
                cleanup: params.request_cleanup().get().flatten(),
            },
        }));
        Ok(())
    })
}

pub(super) extern "C" fn ucp_cleanup(_context: Option<Box<Context>>) {}
