#include "destinations/kafka/envelope.hpp"

#include "destinations/text.hpp"

#include <algorithm>
#include <tuple>

#define TRICKLE_QUOTED(text) #text
#define TRICKLE_TEXT_OF(macro) TRICKLE_QUOTED(macro)

namespace trickle::destination::kafka {

namespace {

/// Takes a name as in SQL and the dot after it from the text.
std::string take_identifier(std::string_view &text) {
    std::string name;
    bool is_quoted = false;
    for (char before = '\0'; !text.empty();) {
        char byte = text[0];
        text.remove_prefix(1);
        if (byte == '.' && !is_quoted)
            break;
        if (byte != '"' || (before == '"' && !is_quoted))
            name += byte;
        is_quoted ^= byte == '"';
        before = byte;
    }
    return name;
}

/// Byte for byte as PostgreSQL's JSON has it, with a short escape where there is one.
std::string label_of(std::string_view name) {
    constexpr std::string_view controls = "\b\f\n\r\t", letters = "bfnrt";
    std::string label = "\"";
    for (const char &byte : name) {
        std::string quoted;
        append_json_string(quoted, {&byte, 1});
        std::size_t at = controls.find(byte);
        label += at != std::string_view::npos ? std::string{'\\', letters[at]} : std::string(inside_of(quoted));
    }
    return label + '"';
}

char operation_of(const TrickleRecord &record) {
    constexpr std::string_view letters = "cudt";
    bool is_read = record.operation == TRICKLE_INSERT && (record.flags & TRICKLE_RECORD_OF_SNAPSHOT);
    return is_read ? 'r' : letters.at(record.operation);
}

const char *snapshot_word(std::uint32_t flags) {
    if (flags & TRICKLE_RECORD_OF_BACKFILL)
        return "incremental";
    return !(flags & TRICKLE_RECORD_OF_SNAPSHOT) ? "false" : flags & TRICKLE_RECORD_ENDS_TRANSACTION ? "last" : "true";
}

std::string number_or_null(std::uint64_t number) {
    return number != 0 ? std::to_string(number) : "null";
}

} // namespace

std::string fit_for_topic(std::string_view name) {
    constexpr std::size_t max_size = 249;
    constexpr std::string_view others = "abcdefghijklmnopqrstuvwxyz0123456789._-";
    std::string fit;
    for (char byte : name)
        if (capitals.find(byte) != std::string_view::npos || others.find(byte) != std::string_view::npos)
            fit += byte;
        else if ((byte & 0xc0) != 0x80)
            fit += '_';
    return shortened(fit, max_size);
}

Table::Table(const Host &host, const TrickleTarget &target) : key_(target.key, target.key_count) {
    std::string_view source = target.source;
    std::string schema = take_identifier(source), table = take_identifier(source);
    std::string prefix = host.option("prefix") ? host.option("prefix") : "trickle";
    topic_ = fit_for_topic(target.is_named ? target.name : prefix + "." + schema + "." + table);

    const char *mode = host.option("decimal_handling");
    Decimals decimals = decimals_named(mode ? mode : "").value_or(Decimals::Precise);
    for (const TrickleColumn &column : std::span(target.columns, target.column_count))
        columns_.push_back({label_of(column.name), Converter(column.type, decimals)});

    source_ = R"("version":"trickle-)" TRICKLE_TEXT_OF(TRICKLE_VERSION) R"(","connector":"postgresql","name":)";
    append_json_string(source_, prefix);
    append_json_string(source_ += R"(,"db":)", host.sync.database);
    append_json_string(source_ += R"(,"schema":)", schema);
    append_json_string(source_ += R"(,"table":)", table);
    source_ += R"(,"sequence":null,"xmin":null)";
}

const Converter &Table::converter_of(std::string_view label, std::size_t likely) const {
    static const Converter none;
    if (likely < columns_.size() && columns_[likely].label == label)
        return columns_[likely].converter;
    auto found = std::ranges::find(columns_, label, &Column::label);
    return found != columns_.end() ? found->converter : none;
}

void Table::write_key(std::string &out, TrickleText key) const {
    if (std::string_view inside = inside_of(view(key)), label = take_json(inside); key_.size() == 1) {
        converter_of(label, key_[0]).for_key().append((out = "{").append(label) += ':', take_json(inside));
        out += '}';
        return;
    }
    struct Member {
        std::ptrdiff_t rank;
        std::string_view label, value;
    };
    std::vector<Member> members;
    for (std::string_view inside = inside_of(view(key)), label; !(label = take_json(inside)).empty();) {
        auto found = std::ranges::find_if(key_, [&](std::int32_t column) { return columns_[column].label == label; });
        Member member{found - key_.begin(), label, take_json(inside)};
        members.insert(std::ranges::upper_bound(members, member.rank, {}, &Member::rank), member);
    }
    out = "{";
    for (const Member &member : members) {
        out.append(out.size() > 1 ? "," : "").append(member.label) += ':';
        converter_of(member.label, 0).for_key().append(out, member.value);
    }
    out += '}';
}

void Table::append_row(std::string &out, TrickleText row) const {
    if (!row.data) {
        out += "null";
        return;
    }
    out += '{';
    std::size_t index = 0;
    for (std::string_view inside = inside_of(view(row)), label; !(label = take_json(inside)).empty(); index++) {
        out.append(index > 0 ? "," : "").append(label) += ':';
        converter_of(label, index).append(out, take_json(inside));
    }
    out += '}';
}

void Table::write_value(std::string &out, const TrickleRecord &record) {
    TrickleText before = record.old_document, after = record.document;
    if (record.operation == TRICKLE_DELETE) {
        before = before.data ? before : after.data ? after : record.key;
        after = {};
    }
    append_row(out = R"({"before":)", before);
    append_row(out += R"(,"after":)", after);
    auto what_shows = [](const TrickleRecord &of) {
        return std::tie(of.position, of.committed_at, of.operation, of.flags);
    };
    if (record.committed_at == 0 || what_shows(record) != what_shows(latest_))
        write_tail(latest_ = record);
    out += tail_;
}

void Table::write_tail(const TrickleRecord &record) {
    constexpr std::int64_t micros_per_milli = 1000;
    std::int64_t now = std::chrono::floor<Milliseconds>(std::chrono::system_clock::now().time_since_epoch()).count();
    std::string &out = tail_.erase();
    out.append(R"(,"source":{)").append(source_).append(R"(,"ts_ms":)");
    out += std::to_string(record.committed_at != 0 ? record.committed_at / micros_per_milli : now);
    out.append(R"(,"snapshot":")").append(snapshot_word(record.flags)) += '"';
    out.append(R"(,"txId":)").append(number_or_null(record.xid));
    out.append(R"(,"lsn":)").append(number_or_null(record.commit_lsn));
    out.append(R"(},"transaction":null,"op":")") += operation_of(record);
    out.append(R"(","ts_ms":)").append(std::to_string(now)) += '}';
}

} // namespace trickle::destination::kafka
