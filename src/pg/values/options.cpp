#include "pg/values/options.hpp"

#include "pg/values/json.hpp"

namespace trickle::pg {

namespace {

constexpr Size max_size = Size{1024} * 1024;

const char *content(const JsonbValue &string) {
    return pnstrdup(string.val.string.val, string.val.string.len);
}

bool is_object(const JsonbValue *value) {
    return value->type == jbvBinary && JsonContainerIsObject(value->val.binary.data);
}

} // namespace

Options::Options(Datum object) : object_(DatumGetJsonbP(object)) {
    if (!JB_ROOT_IS_OBJECT(object_))
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("the options are not a JSON object"),
                errhint("Write them as in '{\"name\": \"value\"}'."));
}

Options::Options(Datum object, std::span<const char *const> known) : Options(object) {
    if (VARSIZE(object_) > max_size)
        ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED), errmsg("the options take more than 1 MB"),
                errhint("To select many keys, stream a stream table that has those rows."));
    for (const char *key : keys())
        if (std::ranges::count(known, std::string_view(key)) == 0)
            ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                    errmsg("unknown option \"%s\"; the known ones are %s", key, joined(known)),
                    errhint("Check its spelling."));
}

Options::Options() {
    static Datum empty = in_context(TopMemoryContext, [] { return jsonb_datum(json_object({})); });
    object_ = DatumGetJsonbP(empty);
}

Options Options::merged_with(const Options &later) const {
    return Options(DirectFunctionCall2(jsonb_concat, datum(), later.datum()));
}

Options Options::changes_to(const Options &wanted) const {
    Options changes;
    for (const char *key : merged_with(wanted).keys())
        if (!is_same_text(text(key), wanted.text(key)))
            changes = changes.merged_with(
                Options(Json::object({{key, wanted.has(key) ? wanted.json(key) : Json{"null"}}}).jsonb()));
    return changes;
}

Vector<const char *> Options::keys() const {
    Vector<const char *> all;
    JsonbIterator *walk = JsonbIteratorInit(&object_->root);
    JsonbValue value;
    while (JsonbIteratorToken token = JsonbIteratorNext(&walk, &value, true))
        if (token == WJB_KEY)
            all.push_back(content(value));
    return all;
}

bool Options::names(const char *key) const {
    return getKeyJsonValueFromContainer(&object_->root, key, static_cast<int>(strlen(key)), nullptr) != nullptr;
}

JsonbValue *Options::find(const char *key) const {
    JsonbValue *value = getKeyJsonValueFromContainer(&object_->root, key, static_cast<int>(strlen(key)), nullptr);
    return value && value->type != jbvNull ? value : nullptr;
}

bool Options::has_object(const char *key) const {
    return has(key) && is_object(find(key));
}

Json Options::json(const char *key) const {
    return {json_text(find(key))};
}

Options Options::without(const char *key) const {
    return Options(DirectFunctionCall2(jsonb_delete, datum(), CStringGetTextDatum(key)));
}

void Options::refuse(const char *key, const char *hint) {
    ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("invalid value for \"%s\" in the options", key),
            errhint("%s", hint));
    pg_unreachable();
}

const char *Options::string(const char *key) const {
    const JsonbValue *value = find(key);
    if (value && value->type != jbvString)
        refuse(key, "Give a string.");
    return value ? content(*value) : nullptr;
}

const char *Options::text(const char *key) const {
    JsonbValue *value = find(key);
    if (value == nullptr || value->type == jbvString)
        return string(key);
    return json(key).source;
}

int Options::keyword(const char *key, std::span<const char *const> keywords) const {
    const char *given = text(key);
    auto found =
        std::ranges::find_if(keywords, [&](const char *word) { return !given || pg_strcasecmp(given, word) == 0; });
    if (found == keywords.end())
        refuse(key, psprintf("Use one of %s.", joined(keywords)));
    return static_cast<int>(found - keywords.begin());
}

int Options::integer(const char *key, int otherwise) const {
    const char *given = text(key);
    int number = otherwise;
    if (given && (!parse_int(given, &number, 0, nullptr) || number < 1))
        refuse(key, "Give a positive integer.");
    return number;
}

int Options::milliseconds(const char *key, int otherwise, int max_hours) const {
    constexpr int hour = 3'600'000;
    const char *given = text(key);
    int time = otherwise;
    if (given && (!parse_int(given, &time, GUC_UNIT_MS, nullptr) || time < 1 || time > max_hours * hour))
        refuse(key, psprintf("Give a time of at most '%dh', such as '5min'.", max_hours));
    return time;
}

bool Options::flag(const char *key) const {
    constexpr const char *words[] = {"false", "true"};
    return keyword(key, words) == 1;
}

Options Options::object(const char *key) const {
    JsonbValue *value = find(key);
    if (value && !is_object(value))
        refuse(key, "Give an object with a member for each table.");
    return value ? Options(PointerGetDatum(JsonbValueToJsonb(value))) : Options();
}

Vector<JsonbValue *> Options::elements(const char *key, const char *hint) const {
    const JsonbValue *array = find(key);
    if (array && (array->type != jbvBinary || is_object(array)))
        refuse(key, hint);
    Vector<JsonbValue *> all;
    for (uint32 i = 0; array && i < JsonContainerSize(array->val.binary.data); i++)
        all.push_back(getIthJsonbValueFromContainer(array->val.binary.data, i));
    return all;
}

Vector<const char *> Options::strings(const char *key) const {
    constexpr const char *hint = "Give an array of strings.";
    Vector<const char *> all;
    for (const JsonbValue *element : elements(key, hint))
        element->type == jbvString ? void(all.push_back(content(*element))) : refuse(key, hint);
    return all;
}

Vector<Options> Options::objects(const char *key) const {
    constexpr const char *hint = "Give an array of objects.";
    Vector<Options> all;
    for (JsonbValue *element : elements(key, hint))
        is_object(element) ? void(all.push_back(Options(PointerGetDatum(JsonbValueToJsonb(element)))))
                           : refuse(key, hint);
    return all;
}

} // namespace trickle::pg
