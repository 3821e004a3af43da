# A folder's files are compiled as one, since most of the work for each would be reading the same headers. That is five
# times as quick, and inlines across them. So two files of a folder may not have a private name in common.

# $(call folder_rule,FOLDER) makes FOLDER.o.
define folder_rule
$(1).o: $(sort $(wildcard $(ROOT)/$(1)/*.cpp))
	@mkdir -p $$(@D)
	$$(CXX) $$(CXXFLAGS) $$(CPPFLAGS) -Wno-subobject-linkage -c -o $$@ \
		$(addprefix -include ,$(sort $(wildcard $(ROOT)/$(1)/*.cpp))) -x c++ /dev/null
-include $(1).d
endef
