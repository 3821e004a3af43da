#include "relay/partitions/router.hpp"

#include "core/hash.hpp"
#include "pg/session/shared_memory.hpp"

namespace trickle::relay {

namespace {

/// There is no lock. One that is torn, or is of another transaction, fails its check.
struct Route {
    pg_atomic_uint64 partitions;
    /// The tag of the transaction, XOR the partitions.
    pg_atomic_uint64 check;
};

constexpr Size route_count = Size{1} << 17;
/// Null unless the library was preloaded.
Route *routes = nullptr;

} // namespace

void request_route_memory() {
    pg::request_shared_area({"trickle routes", [] { return route_count * sizeof(Route); },
                             [](void *memory, bool is_new) {
                                 routes = static_cast<Route *>(memory);
                                 for (Route &route : std::span(routes, is_new ? route_count : 0)) {
                                     pg_atomic_init_u64(&route.partitions, 0);
                                     pg_atomic_init_u64(&route.check, 0);
                                 }
                             }});
}

Router::Router(const Standing &standing) {
    for (const Partition &partition : standing.partitions) {
        passed_.push_back(standing.has(partition) ? partition.position : PG_INT64_MAX);
        own_ |= standing.has(partition) ? bit_of(partition.number) : 0;
        has_all_ &= standing.has(partition);
    }
    core::Digest layout;
    for (uint64 part : {uint64{MyDatabaseId}, uint64{standing.group.stream}, uint64{standing.partitions.span().size()},
                        standing.selection.routing_fingerprint()})
        layout.add(part);
    layout_ = layout.value();
}

uint64 Router::tag_of(core::Xid xid) const {
    return core::hash_bytes(core::bytes_of(xid), layout_ + position_);
}

bool Router::can_skip(core::Xid xid) const {
    if (!is_partitioned() || !routes)
        return false;
    Route &route = routes[(layout_ + position_) % route_count];
    uint64 partitions = pg_atomic_read_u64(&route.partitions);
    return (partitions & own_) == 0 && (partitions ^ pg_atomic_read_u64(&route.check)) == tag_of(xid);
}

void Router::remember(core::Xid xid) const {
    if (!is_partitioned() || !routes)
        return;
    Route &route = routes[(layout_ + position_) % route_count];
    pg_atomic_write_u64(&route.partitions, touched_);
    pg_atomic_write_u64(&route.check, touched_ ^ tag_of(xid));
}

} // namespace trickle::relay
