#include "relay/transformations/handler_batch.hpp"

namespace trickle::relay {

namespace {

/// A quarter of what a jsonb value can take.
constexpr Size max_bytes = Size{64} * 1024 * 1024;

} // namespace

/// By hand, because the server would take each element apart, which needs ten times the memory.
Datum HandlerBatch::array(int count) const {
    StringInfo bytes = makeStringInfo();
    appendStringInfoSpaces(bytes, static_cast<int>(offsetof(Jsonb, root.children) + count * sizeof(JEntry)));
    int start = bytes->len;
    for (int i = 0; i < count; i++) {
        int before = bytes->len;
        while (bytes->len != static_cast<int>(INTALIGN(bytes->len)))
            appendStringInfoChar(bytes, '\0');
        appendBinaryStringInfo(bytes, VARDATA(changes[i]), static_cast<int>(VARSIZE(changes[i]) - VARHDRSZ));
        if (static_cast<uint32>(bytes->len) > JENTRY_OFFLENMASK)
            ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
                    errmsg("a change is too large for a handler's batch"),
                    errhint("Leave its largest columns out, with the option \"columns\"."));
        JEntry extent = i % JB_OFFSET_STRIDE == 0 ? JENTRY_HAS_OFF | (bytes->len - start) : bytes->len - before;
        reinterpret_cast<Jsonb *>(bytes->data)->root.children[i] = JENTRY_ISCONTAINER | extent;
    }
    reinterpret_cast<Jsonb *>(bytes->data)->root.header = JB_FARRAY | count;
    SET_VARSIZE(bytes->data, bytes->len);
    return PointerGetDatum(bytes->data);
}

const char *HandlerBatch::change_id(int index) const {
    return pg::Options(PointerGetDatum(changes[index])).string(change_id_member);
}

HandlerBatch collect_batch(const Standing &standing, Place after, int max_rows) {
    MemoryContext context = CurrentMemoryContext;
    HandlerBatch batch, whole;
    Size bytes = 0;
    auto take = [&](const Change &change) {
        Datum object = change_as_json(change);
        pg::in_context(context, [&] { batch.changes.push_back(DatumGetJsonbPCopy(object)); });
        bytes += VARSIZE(batch.changes.back());
        if (change.ends_transaction())
            whole = {batch.changes, {change.number(Change::position)}};
        return bytes < max_bytes && !(change.ends_transaction() && batch.changes.size() >= max_rows);
    };
    Delivered delivered = deliver(standing, after, true, Sink::of(take));
    note_delivery(standing, delivered);
    batch.end = delivered.place;
    if (batch.end.ordinal == Place::whole)
        return batch;
    if (!whole.changes.empty()) {
        batch.changes.truncate(whole.changes.size());
        return {batch.changes, whole.end};
    }
    if (delivered.stop)
        delivered.stop->raise(standing.group);
    if (!delivered.is_full)
        raise_loss(standing.group, "the feed no longer has its next changes");
    return batch;
}

} // namespace trickle::relay
