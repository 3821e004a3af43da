#include "table/output/output_rows.hpp"

#include "feed/buffers/buffer.hpp"
#include "feed/capture/encode.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/values/json.hpp"

extern "C" {
#include "libpq/pqformat.h"
}

namespace trickle::table {

namespace {

struct Chunk {
    Oid table;
    int64 token;
    int64 first_ordinal;
    Datum bytes;
};

const pg::Catalog<Chunk> chunks("output_chunk", [](Chunk &row, pg::Columns &column) {
    column("stream_table", row.table);
    column("token", row.token);
    column("first_ordinal", row.first_ordinal);
    column("bytes", row.bytes, BYTEAOID);
});
/// The columns of output_rows() before the table's own.
enum { ordinal_column, action_column, identity_column, leading_columns };

class PayloadWriter {
  public:
    PayloadWriter(Oid table, WantedBatch batch, const engine::RowShape &shape)
        : table_(table), batch_(batch), shape_(shape), values_(pg::make_array<core::Value>(shape.size())),
          scratch_(pg::make_array<Datum>(shape.size())), context_(pg::make_context("trickle output")) {
        pg::Vector<core::Column> columns;
        for (int i = 0; i < shape.size(); i++)
            columns.push_back({static_cast<int16>(i + 1), get_typlen(shape.type(i).type), shape.type(i).type});
        layout_.columns = {columns.begin(), columns.end()};
        chunk_ = feed::start_batch(layout_);
        header_size_ = chunk_.len;
    }

    void add(core::Operation operation, engine::Row row) {
        CHECK_FOR_INTERRUPTS();
        for (int i = 0; i < shape_.size(); i++)
            values_[i] = row.nulls[i] ? core::Value() : shape_.image(i, row, scratch_[i]);
        std::span<const core::Value> values(values_, shape_.size());
        Size bound = 1 + core::row_size(layout_.columns, values);
        if (chunk_.len + bound > feed::inline_batch_size)
            flush();
        enlargeStringInfo(&chunk_, static_cast<int>(bound));
        chunk_.data[chunk_.len++] = static_cast<char>(operation);
        chunk_.len = static_cast<int>(core::write_row(chunk_.data + chunk_.len, layout_.columns, values) - chunk_.data);
        (operation == core::Operation::Insert ? payload_.rows.inserted : payload_.rows.deleted)++;
    }

    Payload finish() {
        flush();
        MemoryContextDelete(context_);
        return payload_;
    }

  private:
    void flush() {
        if (chunk_.len == header_size_)
            return;
        pg::in_context(context_, [&] {
            if (payload_.bytes + chunk_.len <= batch_.room)
                chunks.insert({table_, batch_.token, first_ordinal_, PointerGetDatum(feed::seal_batch(chunk_))});
        });
        MemoryContextReset(context_);
        payload_.chunks++;
        payload_.bytes += std::exchange(chunk_.len, header_size_);
        first_ordinal_ = payload_.rows.inserted + payload_.rows.deleted + 1;
    }

    Oid table_;
    WantedBatch batch_;
    const engine::RowShape &shape_;
    core::Value *values_;
    Datum *scratch_;
    MemoryContext context_;
    feed::Layout layout_ = {};
    StringInfoData chunk_;
    int header_size_;
    int64 first_ordinal_ = 1;
    Payload payload_;
};

/// Version 1: SHA-256 of each identity column's length, as four bytes in network order and -1 for null, and image.
Datum row_identity(const core::Value *values, const pg::Vector<int> &columns) {
    StringInfo bytes = makeStringInfo();
    for (int column : columns) {
        core::Value value = values[column];
        pq_sendint32(bytes, value.data() ? static_cast<uint32>(value.size()) : UINT32_MAX);
        if (value.data())
            pg::append(bytes, value);
    }
    return pg::sha256({bytes->data, static_cast<std::size_t>(bytes->len)});
}

bool fits(const core::BatchReader &chunk, TupleDesc result, const pg::Vector<int> &identity) {
    constexpr Oid leading_types[] = {INT8OID, TEXTOID, BYTEAOID};
    int count = static_cast<int>(chunk.column_count());
    if (result->natts != leading_columns + count || std::ranges::any_of(identity, [&](int i) { return i >= count; }))
        return false;
    for (int i = 0; i < result->natts; i++)
        if (TupleDescAttr(result, i)->atttypid !=
            (i < leading_columns ? leading_types[i] : chunk.column(i - leading_columns).type))
            return false;
    return true;
}

} // namespace

Payload write_payload(Oid table, WantedBatch batch, std::span<const engine::Delta *> deltas) {
    PayloadWriter writer(table, batch, deltas[0]->shape());
    for (int sign : {-1, 1})
        for (const engine::Delta *delta : deltas)
            for (engine::Delta::Cursor cursor(*delta); cursor.next();)
                for (int64 copies = sign * cursor.weight(); copies > 0; copies--)
                    writer.add(sign < 0 ? core::Operation::Delete : core::Operation::Insert, cursor.row());
    return writer.finish();
}

int64 count_chunks(Oid table, int64 token, Snapshot snapshot) {
    return chunks.count({table, token}, snapshot);
}

void remove_chunks(pg::Key key) {
    chunks.remove(key);
}

Oid create_delta_relation(Oid table) {
    for (const char *name : {"_batch_token", "_ordinal", "_action", "_row_identity"})
        if (get_attnum(table, name) != InvalidAttrNumber)
            ereport(ERROR, errcode(ERRCODE_DUPLICATE_COLUMN),
                    errmsg("a delta relation has a column \"%s\" of its own", name),
                    errhint("Rename that column of stream table \"%s\".", get_rel_name(table)));
    StringInfo columns = makeStringInfo();
    for (Form_pg_attribute column : pg::live_columns(table))
        appendStringInfo(columns, ", %s %s", quote_identifier(NameStr(column->attname)),
                         pg::declared_type(pg::ColumnType::of(column)));
    return pg::create_private_view(
        "output_delta", table,
        psprintf("SELECT c.token AS _batch_token, r.* FROM trickle_store.output_place c, "
                 "trickle_store.output_rows(c.stream_table, c.token, c.first_ordinal) "
                 "AS r (_ordinal bigint, _action text, _row_identity bytea%s) WHERE c.stream_table = '%u'::oid",
                 columns->data, table));
}

} // namespace trickle::table

TRICKLE_SQL_FUNCTION(trickle_output_rows) {
    using namespace trickle;
    using namespace trickle::table;
    enum { stream_table, token, first_ordinal };
    Oid table = PG_GETARG_OID(stream_table);
    // Whatever the grants on the view: the rows include deleted ones, and no policy applies to them.
    pg::require_owner(table);
    InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
    auto *result = castNode(ReturnSetInfo, fcinfo->resultinfo);
    std::optional<Chunk> stored =
        chunks.find({table, PG_GETARG_DATUM(token), PG_GETARG_DATUM(first_ordinal)}, GetActiveSnapshot());
    if (!stored)
        return 0;
    std::string_view bytes = pg::payload(stored->bytes);
    core::BatchReader chunk = feed::open_batch(bytes);
    pg::Vector<int> identity = get_log(table, GetActiveSnapshot()).identity_columns;
    if (!fits(chunk, result->setDesc, identity))
        ereport(ERROR, errcode(pg::log_incomplete),
                errmsg("an output batch of stream table \"%s\" has other columns", get_rel_name(table)),
                errhint("Drop its consumers, and register them again."));

    auto *values = pg::make_array<core::Value>(chunk.column_count());
    engine::RowBuffer row(result->setDesc->natts);
    for (int64 ordinal = PG_GETARG_INT64(first_ordinal); !chunk.at_end(); ordinal++) {
        bool is_insert = pg::call_core([&] {
            core::Operation operation = chunk.read_operation();
            chunk.read_row(values);
            return operation == core::Operation::Insert;
        });
        row.set(ordinal_column, Int64GetDatum(ordinal));
        row.set(action_column, CStringGetTextDatum(is_insert ? "INSERT" : "DELETE"));
        row.set(identity_column, row_identity(values, identity));
        for (int i = leading_columns; i < result->setDesc->natts; i++) {
            Form_pg_attribute column = TupleDescAttr(result->setDesc, i);
            core::Value value = values[i - leading_columns];
            row.set(i, value.data() ? pg::from_image(value, column->attlen, column->attbyval) : 0, !value.data());
        }
        tuplestore_putvalues(result->setResult, result->setDesc, row.values, row.nulls);
    }
    return 0;
}
