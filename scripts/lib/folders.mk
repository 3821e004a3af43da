# A folder's files are compiled as one, since most of the work for each would be reading the same headers. That is five
# times as quick, and inlines across them. So two files of a layer may not have a private name in common.

# $(call sources_in,FOLDER): with those of its subfolders, but for the HTTP server's, which is a module of its own.
sources_in = $(sort $(wildcard $(ROOT)/$(1)/*.cpp) \
	$(if $(filter src,$(1)),,$(filter-out $(ROOT)/src/control/http/%,$(wildcard $(ROOT)/$(1)/*/*.cpp))))

# $(call folder_rule,FOLDER) makes FOLDER.o.
define folder_rule
$(1).o: $(call sources_in,$(1))
	@mkdir -p $$(@D)
	$$(CXX) $$(CXXFLAGS) $$(CPPFLAGS) -Wno-subobject-linkage -c -o $$@ \
		$(addprefix -include ,$(call sources_in,$(1))) -x c++ /dev/null
-include $(1).d
endef
