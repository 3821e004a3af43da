#include "relay/alteration.hpp"

#include "relay/control.hpp"

namespace trickle::relay {

namespace {

constexpr pg::Catalog alterations = control("alteration");

} // namespace

void record_alterations(const Stream &stream, const pg::Vector<Oid> &relations) {
    Datum xid = UInt64GetDatum(U64FromFullTransactionId(GetTopFullTransactionId()));
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    for (const Root &root : roots_of(stream))
        if (relations.contains(root.table))
            alterations.put({stream.view, xid, root.table},
                            {stream.view, xid, root.table, shape_datum(read_shape({&root, 1}, snapshot))});
    UnregisterSnapshot(snapshot);
}

pg::Vector<Alteration> take_alterations(Oid stream, const core::Frontier &frontier) {
    pg::Vector<Alteration> taken;
    for (const pg::Row &row : alterations.select({stream}))
        if (frontier.sees(DatumGetUInt64(row[1]))) {
            for (const Table &table : shape_from(row[3]).tables)
                taken.push_back({DatumGetUInt64(row[1]), table});
            alterations.remove({stream, row[1], row[2]});
        }
    return taken;
}

} // namespace trickle::relay
