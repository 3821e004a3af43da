#include "destinations/opensearch/indexes.hpp"

#include "destinations/text.hpp"

#include <algorithm>

namespace trickle::destination::opensearch {

namespace {

/// No index can have a capital in its name, so a stale writer does not even create one by accident.
constexpr std::string_view writer_prefix = "Trickle-";
constexpr std::string_view infix = "-trickle-";

std::string name_of(std::string_view target) {
    // These may come anywhere but first.
    return shortened(percent_encoded(target.substr(0, 1), "") + percent_encoded(target.substr(1), "._-"), 180);
}

/// Zero unless the text is the prefix, and then a number.
std::int64_t number_after(const std::string &text, std::string_view prefix) {
    bool has_digit = text.starts_with(prefix) && text[prefix.size()] >= '0' && text[prefix.size()] <= '9';
    return has_digit ? std::strtoll(text.c_str() + prefix.size(), nullptr, 10) : 0;
}

/// Guessed from a first value, 1 would make a numeric column one of integers. Null to leave it to OpenSearch.
const char *field_type_of(std::string_view type) {
    if (type.starts_with("numeric") || type.starts_with("real") || type.starts_with("double precision"))
        return "double";
    return type.starts_with("timestamp") || type == "date" || type == "date[]" ? "date" : nullptr;
}

/// `indexes` is as in a path.
Response aliases_of(Http &http, const std::string &indexes) {
    return http.send({"GET", "/" + indexes + "/_alias?ignore_unavailable=true"}).good();
}

std::string action(const char *verb, const std::string &index, const std::string &alias = "", const char *more = "") {
    return R"({")" + std::string(verb) + R"(": {"index": ")" + index +
           (alias.empty() ? "" : R"(", "alias": ")" + alias) + "\"" + more + "}},";
}

/// Only one index can be that of an alias, so of two syncs that give it theirs at once, one fails.
constexpr const char *as_only_one = R"(, "is_write_index": true)";

/// OpenSearch refuses every document that has one of these.
constexpr std::string_view own_fields[] = {"_id",      "_index",  "_source",      "_routing",
                                           "_version", "_seq_no", "_field_names", "_ignored"};

} // namespace

std::string in_path(std::string_view name) {
    return percent_encoded(name, std::string(capitals) + "_-");
}

Indexes::Indexes(const Host &host, Http &http) : host_(host), http_(http) {
    for (const TrickleTarget &target : host.targets()) {
        for (const TrickleColumn &column : std::span(target.columns, target.column_count))
            if (std::ranges::count(own_fields, column.name) > 0)
                throw Failure(std::string("column \"") + column.name +
                              "\" has the name of a field of OpenSearch's own; rename it in a transform");
        names_.push_back(name_of(target.name));
        indexes_.push_back(names_.back() + std::string(infix) + std::to_string(host.sync.generations[indexes_.size()]));
    }
}

std::string Indexes::writer_alias(std::uint32_t target, std::int64_t token) const {
    return std::string(writer_prefix) + std::to_string(token) + "-" + indexes_[target];
}

bool Indexes::is_intact(const std::string &index, std::int64_t token) {
    Response found = aliases_of(http_, in_path(index));
    return std::ranges::any_of(found.json()[index]["aliases"].members(),
                               [&](const auto &alias) { return number_after(alias.first, writer_prefix) >= token; });
}

Indexes::Showing Indexes::showing(std::uint32_t target) {
    Showing showing;
    Response found = aliases_of(http_, in_path(names_[target]));
    for (const auto &[index, details] : found.json().members())
        (index == indexes_[target] ? showing.own : showing.other) = true;
    return showing;
}

/// It gives only defaults, so that the properties of an index template win.
void Indexes::create(std::uint32_t number) {
    const TrickleTarget &target = host_.targets()[number];
    std::string defaults;
    for (std::size_t i = 0; i < target.column_count; i++)
        if (const char *type = field_type_of(target.columns[i].type)) {
            defaults.append(defaults.empty() ? "" : ",").append(R"({"trickle_)").append(std::to_string(i));
            append_json_string(defaults += R"(": {"path_match": )", target.columns[i].name);
            defaults.append(R"(, "mapping": {"type": ")").append(type).append(R"(", "ignore_malformed": true}}})");
        }
    std::string body =
        R"({"settings": {"index.gc_deletes": "5m"}, "mappings": {"date_detection": false, "dynamic_templates": [)" +
        defaults + "]}}";
    http_.send({"PUT", "/" + in_path(indexes_[number]), body}).good();
}

Response Indexes::find_family(std::uint32_t target) {
    return aliases_of(http_, in_path(names_[target]) + "," + in_path(names_[target] + std::string(infix)) + "*");
}

std::vector<std::string> Indexes::in_place_of(std::uint32_t target) {
    std::vector<std::string> indexes;
    const std::string &name = names_[target], family = name + std::string(infix);
    Response found = find_family(target);
    for (const auto &[index, details] : found.json().members())
        if (index == name || details["aliases"][name] || index == family + std::to_string(number_after(index, family)))
            indexes.push_back(index);
    return indexes;
}

void Indexes::take(std::int64_t token, bool is_live, bool with_left_out,
                   const std::function<bool(const std::string &)> &may_go) {
    std::string actions;
    auto take_target = [&](std::uint32_t target) {
        const std::string &name = names_[target], &own = indexes_[target], family = name + std::string(infix);
        std::string writer = writer_alias(target, token);
        Response found = find_family(target);
        for (const auto &[index, details] : found.json().members()) {
            std::int64_t generation = number_after(index, family);
            bool is_ours = index == family + std::to_string(generation),
                 is_shown = index == name || details["aliases"][name];
            if (is_shown && !is_ours && !host_.sync.may_replace)
                throw Failure(
                    std::string("the name ")
                        .append(name)
                        .append(
                            R"( is taken by an index that trickle has not made; delete it, or set "on_existing" to "replace")"));
            if (is_shown && is_live && index != own && !may_go(index))
                throw Fenced();
            // An index that only has the name as an alias can do without it.
            if (is_shown && is_live && !is_ours)
                actions += index == name ? action("remove_index", index) : action("remove", index, name);
            if (is_ours && index != own && (is_live ? is_shown || generation < host_.sync.generation : !is_shown))
                actions += action("remove_index", index);
        }
        if (!found.json()[own])
            create(target);
        for (const auto &[alias, details] : found.json()[own]["aliases"].members()) {
            if (number_after(alias, writer_prefix) > token)
                throw Fenced();
            if (number_after(alias, writer_prefix) > 0 && alias != writer)
                actions += action("remove", own, alias);
        }
        actions += action("add", own, writer) + (is_live ? action("add", own, name, as_only_one) : "");
    };
    for (std::uint32_t target = 0; target < names_.size(); target++)
        if (with_left_out || !host_.targets()[target].is_left_out)
            take_target(target);
    if (actions.empty())
        return;
    actions.pop_back();
    if (!http_.send({"POST", "/_aliases", R"({"actions": [)" + actions + "]}"}).good().json()["acknowledged"].is_true())
        Host::time_out();
}

} // namespace trickle::destination::opensearch
