#include "worker/parcel.hpp"

#include "pg/memory.hpp"
#include "pg/session/shared_memory.hpp"

extern "C" {
#include "utils/dsa.h"
}

namespace trickle::worker {

namespace {

/// What does not fit goes to dynamic segments.
constexpr Size first_size = Size{1024} * 1024;
void *first_segment = nullptr;

dsa_area *parcels() {
    static dsa_area *area = nullptr;
    if (area == nullptr) {
        area = pg::in_context(TopMemoryContext, [] { return dsa_attach_in_place(first_segment, nullptr); });
        dsa_pin_mapping(area);
        on_shmem_exit(dsa_on_shmem_exit_release_in_place, PointerGetDatum(first_segment));
    }
    return area;
}

} // namespace

void request_parcel_memory() {
    pg::request_shared_area({"trickle parcels", [] { return first_size; },
                             [](void *memory, bool is_new) {
                                 first_segment = memory;
                                 if (!is_new)
                                     return;
                                 dsa_area *area = dsa_create_in_place(memory, first_size,
                                                                      pg::new_tranche("trickle parcels"), nullptr);
                                 dsa_pin(area);
                                 dsa_detach(area);
                             }});
}

Parcel pack(std::string_view bytes) {
    Parcel parcel = dsa_allocate(parcels(), sizeof(Size) + bytes.size());
    auto *size = static_cast<Size *>(dsa_get_address(parcels(), parcel));
    *size = bytes.size();
    std::ranges::copy(bytes, reinterpret_cast<char *>(size + 1));
    return parcel;
}

std::string_view unpack(Parcel parcel) {
    if (parcel == 0)
        return "";
    const auto *size = static_cast<const Size *>(dsa_get_address(parcels(), parcel));
    std::string_view copy(static_cast<char *>(memcpy(palloc(*size), size + 1, *size)), *size);
    discard(parcel);
    return copy;
}

void discard(Parcel parcel) {
    if (parcel != 0)
        dsa_free(parcels(), parcel);
}

} // namespace trickle::worker
