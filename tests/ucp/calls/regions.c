/* Mapped memory, and the key to the other side's region of the same kind. */
#include "calls.h"

struct region map(void *address, size_t len, unsigned flags) {
    ucp_mem_h memh;
    ucp_mem_map_params_t params = {.address = address, .length = len, .flags = flags};
    params.field_mask =
        UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS;
    OK(ucp_mem_map(context, &params, &memh));
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH |
                                         UCP_MEM_ATTR_FIELD_MEM_TYPE};
    OK(ucp_mem_query(memh, &attr));
    /* The mapping may be wider than was asked for. */
    uintptr_t first = (uintptr_t)attr.address, wanted = address ? (uintptr_t)address : first;
    CHECK(len == 0 || (first != 0 && first <= wanted && wanted + len <= first + attr.length));
    CHECK(!(flags & UCP_MEM_MAP_FIXED) || attr.address == address);
    return (struct region){.memh = memh, .type = attr.mem_type, .bytes = (unsigned char *)wanted, .len = len};
}

void share(struct region *region, ucp_ep_h ep) {
    void *key;
    uint64_t address = (uintptr_t)region->bytes;
    memcpy(&region->remote, swap(&address, sizeof address), sizeof address);
    OK(ucp_rkey_pack(context, region->memh, &key, &region->key_len));
    OK(ucp_ep_rkey_unpack(ep, swap(key, region->key_len), &region->rkey));
    ucp_rkey_buffer_release(key);
    barrier();
}

void unmap(struct region *region) {
    ucp_rkey_destroy(region->rkey);
    barrier();
    OK(ucp_mem_unmap(context, region->memh));
}

void flush(ucp_ep_h ep) { OK(finish(ucp_ep_flush_nbx(ep, plain()))); }
