//! Every public function of UCP, by name. `scripts/build-libucp` reads the names from this file.
//!
//! They are not exported, since the provider is this library too, and is loaded beside the real UCX.

use super::{
    key::ucp_rkey_buffer_release as ucp_memh_buffer_release,
    request::ucp_tag_recv_request_test as ucp_request_test,
};

macro_rules! table {
    ($($module:ident { $($name:ident)* })* ; $($alias:ident)*) => {
        pub(crate) fn find(name: &str) -> *const () {
            match name {
                $($(stringify!($name) => super::$module::$name as *const (),)*)*
                $(stringify!($alias) => $alias as *const (),)*
                _ => std::ptr::null(),
            }
        }
    };
}

table! {
    active {
        ucp_am_send_nbx
    }
    config {
        ucp_config_modify ucp_config_print ucp_config_read ucp_config_release
    }
    context {
        ucp_cleanup ucp_init_version
    }
    data {
        ucp_dt_query
    }
    endpoint {
        ucp_ep_create ucp_ep_modify_nb
    }
    flush {
        ucp_ep_close_nbx ucp_ep_flush_nbx ucp_worker_fence ucp_worker_flush_nbx
    }
    generic {
        ucp_dt_create_generic ucp_dt_destroy
    }
    handler {
        ucp_am_data_release ucp_am_recv_data_nbx ucp_worker_set_am_recv_handler
    }
    key {
        ucp_ep_rkey_unpack ucp_memh_pack ucp_rkey_buffer_release ucp_rkey_compare ucp_rkey_destroy ucp_rkey_pack
        ucp_rkey_ptr ucp_worker_address_query ucp_worker_release_address
    }
    listener {
        ucp_conn_request_query ucp_listener_create ucp_listener_destroy ucp_listener_query ucp_listener_reject
    }
    mapping {
        ucp_mem_advise ucp_mem_map ucp_mem_query ucp_mem_unmap
    }
    older {
        ucp_am_send_nb ucp_atomic_add32 ucp_atomic_add64 ucp_atomic_cswap32 ucp_atomic_cswap64 ucp_atomic_fadd32
        ucp_atomic_fadd64 ucp_atomic_fetch_nb ucp_atomic_post ucp_atomic_swap32 ucp_atomic_swap64
        ucp_disconnect_nb ucp_ep_close_nb ucp_ep_destroy ucp_ep_flush ucp_ep_flush_nb ucp_get ucp_get_nb
        ucp_get_nbi ucp_put ucp_put_nb ucp_put_nbi ucp_stream_recv_nb ucp_stream_send_nb ucp_tag_msg_recv_nb
        ucp_tag_recv_nb ucp_tag_recv_nbr ucp_tag_send_nb ucp_tag_send_nbr ucp_tag_send_sync_nb ucp_worker_flush
        ucp_worker_flush_nb ucp_worker_get_address ucp_worker_set_am_handler
    }
    progress {
        ucp_worker_progress
    }
    query {
        ucp_context_print_info ucp_context_query ucp_ep_evaluate_perf ucp_ep_print_info ucp_ep_query
        ucp_get_version ucp_get_version_string ucp_lib_query ucp_mem_print_info ucp_request_query
        ucp_worker_print_info ucp_worker_query
    }
    request {
        ucp_request_check_status ucp_request_free ucp_request_is_completed ucp_request_release
        ucp_stream_recv_request_test ucp_tag_recv_request_test
    }
    rma {
        ucp_atomic_op_nbx ucp_get_nbx ucp_put_nbx
    }
    stream {
        ucp_stream_data_release ucp_stream_recv_data_nb ucp_stream_recv_nbx ucp_stream_send_nbx
        ucp_stream_worker_poll
    }
    tag {
        ucp_request_cancel ucp_tag_msg_recv_nbx ucp_tag_probe_nb ucp_tag_recv_nbx ucp_tag_send_nbx
        ucp_tag_send_sync_nbx
    }
    unsupported {
        ucp_device_counter_init ucp_device_counter_read ucp_device_get_mem_list_length
        ucp_device_local_mem_list_create ucp_device_mem_list_release ucp_device_remote_mem_list_create
        ucp_request_alloc
    }
    wake {
        ucp_worker_arm ucp_worker_get_efd ucp_worker_signal ucp_worker_wait ucp_worker_wait_mem
    }
    worker {
        ucp_worker_create ucp_worker_destroy
    }
    ; ucp_memh_buffer_release ucp_request_test
}
