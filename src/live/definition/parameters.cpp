#include "live/definition/parameters.hpp"

#include "pg/trees/nodes.hpp"
#include "pg/values/json_values.hpp"

namespace trickle::live {

namespace {

/// Tokens carry them, and have to fit in a header or a URL.
constexpr Size max_parameter_bytes = 4096;

[[noreturn]] void refuse_parameters(const Definition &definition) {
    ereport(
        ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
        errmsg("live query \"%s\" takes %d parameters", definition.name, definition.parameter_types.size()),
        errhint("Pass a JSON array of their values: [%s].", pg::joined(definition.parameter_types, format_type_be)));
    pg_unreachable();
}

void require_small(Size size) {
    if (size > max_parameter_bytes)
        ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED), errmsg("the parameters take more than 4 kB"),
                errhint("Keep long lists in a table, and join it."));
}

/// What the type's input function takes. Null for a JSON null.
const char *input_for(JsonbValue *value, Oid declared) {
    check_stack_depth();
    Oid type = getBaseType(declared);
    bool is_json = type == JSONOID || type == JSONBOID;
    if (value->type == jbvNull)
        return nullptr;
    if (value->type == jbvString && !is_json)
        return pnstrdup(value->val.string.val, value->val.string.len);
    if (!type_is_array(type) || value->type != jbvBinary || !JsonContainerIsArray(value->val.binary.data))
        return pg::json_text(value);
    pg::Vector<const char *> elements;
    for (uint32 i = 0; i < JsonContainerSize(value->val.binary.data); i++)
        elements.push_back(input_for(getIthJsonbValueFromContainer(value->val.binary.data, i), get_element_type(type)));
    return OidOutputFunctionCall(F_ARRAY_OUT, pg::text_array(elements.span()));
}

Const *parse_constant(const char *text, Oid type) {
    Oid input, argument;
    getTypeInputInfo(type, &input, &argument);
    Datum value = OidInputFunctionCall(input, text ? pstrdup(text) : nullptr, argument, -1);
    return makeConst(type, -1, get_typcollation(type), get_typlen(type), value, text == nullptr, get_typbyval(type));
}

} // namespace

Parameters read_parameters(const Definition &definition, Datum array) {
    require_small(toast_raw_datum_size(array) / 4);
    Jsonb *given = DatumGetJsonbP(array);
    if (!JB_ROOT_IS_ARRAY(given) || JB_ROOT_IS_SCALAR(given) ||
        JB_ROOT_COUNT(given) != definition.parameter_types.span().size())
        refuse_parameters(definition);
    pg::Vector<const Const *> values;
    for (Oid type : definition.parameter_types)
        values.push_back(
            parse_constant(input_for(getIthJsonbValueFromContainer(&given->root, values.size()), type), type));

    Parameters parameters;
    Size size = 0;
    pg::run_with_output_settings(GetUserId(), [&] {
        for (const Const *value : values) {
            Oid output;
            bool is_varlena;
            getTypeOutputInfo(value->consttype, &output, &is_varlena);
            const char *text =
                parameters.push_back(value->constisnull ? nullptr : OidOutputFunctionCall(output, value->constvalue));
            require_small(size += text ? strlen(text) : 0);
        }
    });
    return parameters;
}

Query *with_parameters(const Definition &definition, const Parameters &parameters) {
    if (parameters.size() != definition.parameter_types.size())
        refuse_parameters(definition);
    pg::Vector<const Const *> values;
    pg::run_with_output_settings(GetUserId(), [&] {
        for (const char *text : parameters)
            values.push_back(parse_constant(text, definition.parameter_types[values.size()]));
    });
    return pg::rewrite_deep(pg::copy(definition.query), [&](Node *node, int) -> Node * {
        const auto *parameter = reinterpret_cast<Param *>(node);
        if (!IsA(node, Param) || parameter->paramkind != PARAM_EXTERN)
            return nullptr;
        Const *value = pg::copy(values[parameter->paramid - 1]);
        value->constcollid = parameter->paramcollid;
        return pg::node(value);
    });
}

} // namespace trickle::live
