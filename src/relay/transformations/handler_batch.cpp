#include "relay/transformations/handler_batch.hpp"

#include "pg/values/json_values.hpp"

namespace trickle::relay {

namespace {

/// A quarter of what a jsonb value can take.
constexpr Size max_bytes = Size{64} * 1024 * 1024;

struct Member {
    const char *name;
    Oid type;
};

constexpr Member members[Change::field_count] = {{"epoch", INT8OID},
                                                 {"stream_position", INT8OID},
                                                 {"ordinal", INT8OID},
                                                 {"is_last", BOOLOID},
                                                 {"change_id", TEXTOID},
                                                 {"xid", INT8OID},
                                                 {"commit_lsn", PG_LSNOID},
                                                 {"committed_at", TIMESTAMPTZOID},
                                                 {"relation", TEXTOID},
                                                 {"op", TEXTOID},
                                                 {"key", JSONBOID},
                                                 {"old", JSONBOID},
                                                 {"new", JSONBOID},
                                                 {"column_states", JSONBOID},
                                                 {"changed_columns", TEXTARRAYOID}};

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
    return pg::Options(PointerGetDatum(changes[index])).string(members[Change::id].name);
}

HandlerBatch collect_batch(const Standing &standing, Place after, int max_rows) {
    std::array<pg::JsonType *, Change::field_count> types;
    std::ranges::transform(members, types.begin(), pg::JsonType::of, &Member::type);
    MemoryContext context = CurrentMemoryContext;
    HandlerBatch batch, whole;
    Size bytes = 0;
    auto take = [&](const Change &change) {
        std::array<JsonbPair, Change::field_count> pairs;
        for (int i = 0; const pg::NullableValue &field : change.fields) {
            pairs[i] = {pg::json_string(members[i].name), field ? types[i]->convert(*field) : JsonbValue{jbvNull}};
            i++;
        }
        Datum object = pg::jsonb_datum(pg::sorted_json_object(pairs));
        pg::in_context(context, [&] { batch.changes.push_back(DatumGetJsonbPCopy(object)); });
        bytes += VARSIZE(batch.changes.back());
        if (change.ends_transaction())
            whole = {batch.changes, {change.number(Change::position)}};
        return bytes < max_bytes && !(change.ends_transaction() && batch.changes.size() >= max_rows);
    };
    Delivered delivered = deliver(standing, after, true, Sink::of(take));
    note_delivery(standing.group, delivered);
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
