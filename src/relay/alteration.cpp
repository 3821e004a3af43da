#include "relay/alteration.hpp"

#include "relay/control.hpp"

namespace trickle::relay {

namespace {

struct StoredAlteration {
    Oid stream;
    core::Xid xid;
    Oid relation;
    Shape shape;
};

const ControlTable<StoredAlteration> alterations("alteration", [](StoredAlteration &row, pg::Columns &column) {
    column("stream", row.stream);
    column("xid", row.xid, XID8OID);
    column("relation", row.relation);
    column("shape", row.shape);
});

} // namespace

void record_alterations(const Stream &stream, const pg::Vector<Oid> &relations) {
    core::Xid xid = U64FromFullTransactionId(GetTopFullTransactionId());
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    for (const Root &root : roots_of(stream))
        if (relations.contains(root.table))
            alterations.put({stream.view, xid, root.table, read_shape({&root, 1}, snapshot)});
    UnregisterSnapshot(snapshot);
}

pg::Vector<Alteration> take_alterations(Oid stream, const core::Frontier &frontier) {
    pg::Vector<Alteration> taken;
    for (const StoredAlteration &row : alterations.select({stream}))
        if (frontier.sees(row.xid)) {
            for (const Table &table : row.shape.tables)
                taken.push_back({row.xid, table});
            alterations.remove({stream, row.xid, row.relation});
        }
    return taken;
}

} // namespace trickle::relay
