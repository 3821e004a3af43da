// The stored form of shapes.
#include "core/hash.hpp"
#include "pg/fence.hpp"
#include "relay/control.hpp"
#include "relay/schemas/shape.hpp"

extern "C" {
#include "libpq/pqformat.h"
}

namespace trickle::relay {

namespace {

const ControlTable<SchemaVersion> versions("shape", [](SchemaVersion &row, pg::Columns &column) {
    column("stream", row.stream);
    column("stream_position", row.position);
    column("round_end", row.round_end);
    column("tables", row.shape);
    column.packed("causes", row.causes);
});

/// With ShapeReader, it lets one function describe the format for both directions.
struct ShapeWriter {
    StringInfo bytes = makeStringInfo();

    template <class Number>
    void number(const Number &value) {
        pq_sendint32(bytes, static_cast<uint32>(value));
    }
    void string(const char *value) { pq_sendbytes(bytes, value, static_cast<int>(strlen(value)) + 1); }
    template <class T, class Each>
    void list(const pg::Vector<T> &items, Each each) {
        number(items.size());
        std::ranges::for_each(items, each);
    }
};

struct ShapeReader {
    StringInfo bytes = makeStringInfo();

    template <class Number>
    void number(Number &value) {
        value = static_cast<Number>(pq_getmsgint(bytes, sizeof(uint32)));
    }
    void string(const char *&value) { value = pq_getmsgrawstring(bytes); }
    template <class T, class Each>
    void list(pg::Vector<T> &items, Each each) {
        for (uint32 left = pq_getmsgint(bytes, sizeof(uint32)); left > 0; left--)
            each(items.push_back({}));
    }
};

template <class Coder>
void code(Coder &coder, Shape &shape) {
    auto number = [&](auto &value) { coder.number(value); };
    auto flags = [&](auto &...each) {
        int bits = 0, place = 0;
        ((bits |= int{each} << place++), ...);
        number(bits);
        ((each = bits & 1, bits >>= 1), ...);
    };
    coder.list(shape.tables, [&](Table &table) {
        number(table.root);
        coder.string(table.name);
        coder.list(table.columns, [&](Column &column) {
            number(column.number);
            number(column.type);
            coder.string(column.name);
            coder.string(column.type_name);
            flags(column.is_published, column.has_other_values, column.is_only_widened);
        });
        coder.list(table.key, number);
        coder.list(table.leaves, [&](Leaf &leaf) {
            number(leaf.table);
            coder.list(leaf.columns, number);
            number(leaf.is_gone);
        });
        number(table.is_gone);
        flags(table.has_other_rows, table.has_only_other_values);
    });
}

} // namespace

Datum shape_datum(const Shape &shape) {
    ShapeWriter encoder;
    Shape same = shape;
    code(encoder, same);
    pq_sendint64(encoder.bytes, core::hash_bytes({encoder.bytes->data, static_cast<Size>(encoder.bytes->len)}));
    return pg::varlena_datum({encoder.bytes->data, static_cast<Size>(encoder.bytes->len)});
}

Shape shape_from(Datum stored) {
    std::string_view bytes = pg::payload(stored), body = bytes.substr(0, bytes.size() - sizeof(uint64));
    if (bytes.substr(body.size()) != core::bytes_of(pg_hton64(core::hash_bytes(body))))
        ereport(ERROR, errcode(pg::feed_corrupt), errmsg("the stored description of a stream's tables is corrupt"),
                errhint("Drop the stream, and create it again."));
    ShapeReader decoder;
    pg::append(decoder.bytes, body);
    Shape shape;
    code(decoder, shape);
    return shape;
}

Shape present_part(const Shape &shape) {
    Shape present;
    for (const Table &table : shape.tables) {
        if (table.is_gone)
            continue;
        Table &copy = present.tables.push_back({table.root, table.name, table.columns.copy(), table.key});
        for (Column &column : copy.columns)
            column.has_other_values = column.is_only_widened = false;
        for (const Leaf &leaf : table.leaves)
            if (!leaf.is_gone)
                copy.leaves.push_back(leaf);
    }
    return present;
}

bool is_same_shape(const Shape &a, const Shape &b) {
    return pg::payload(shape_datum(present_part(a))) == pg::payload(shape_datum(present_part(b)));
}

SchemaVersion schema_version_at(Oid stream, int64 position) {
    return versions.at_most({stream, position}).value_or(SchemaVersion{});
}

std::optional<SchemaVersion> schema_version_after(Oid stream, int64 position) {
    return versions.at_least({stream, position + 1});
}

void store_schema_version(Oid stream, SchemaVersion version) {
    version.stream = stream;
    versions.insert(version);
}

void remove_schema_versions_before(Oid stream, int64 position) {
    while (std::optional<SchemaVersion> version = versions.at_most({stream, position - 1}))
        versions.remove({stream, version->position});
}

} // namespace trickle::relay
